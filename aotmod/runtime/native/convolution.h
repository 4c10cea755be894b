// A convolution as a product by panels, whose rows are the patches of an image. With few images, oneDNN spends as long
// on changing the layout of the weights as on the sums.
#include <vector>

namespace aotmod {

// One dimension is treated as two, with a height of 1.
inline View with_height(View v) {
  if (v.rank == 3) v.size[3] = v.size[2], v.stride[3] = v.stride[2], v.size[2] = 1, v.stride[2] = v.size[3] * v.stride[3], v.rank = 4;
  return v;
}

struct Patches {
  const Convolution& problem;
  const View &image, &weight, &out;
  int64_t batch;

  // For one place in the window, a stretch of patches has its elements in one line of the image.
  struct Stretch {
    int64_t to, from, count;  // in elements, for the first channel
  };

  std::vector<Stretch> stretches(const Matrix& to, int64_t first) const {
    auto& [_, step, padding, dilation] = problem;
    std::vector<Stretch> found;
    for (int64_t patch = 0, n; patch < to.rows; patch += n) {
      int64_t y = (first + patch) / out.size[3], x = (first + patch) % out.size[3];
      n = std::min(to.rows - patch, out.size[3] - x);
      for (int64_t column = 0; column < weight.size[3]; column++) {
        int64_t start = x * step[1] + column * dilation[1] - padding[1], begin = std::max<int64_t>(0, -floor_div(start, step[1]));
        int64_t end = std::min(n, floor_div(image.size[3] - 1 - start, step[1]) + 1);
        for (int64_t row = 0; row < weight.size[2]; row++) {
          int64_t line = y * step[0] + row * dilation[0] - padding[0], place = row * weight.size[3] + column;
          int64_t from = batch * image.stride[0] + line * image.stride[2] + (start + begin * step[1]) * image.stride[3];
          for (int64_t i = 0; line >= 0 && line < image.size[2] && begin + i < end; i += W) {
            found.push_back({place * to.column_step + patch + begin + i, from + i * step[1] * image.stride[3], std::min<int64_t>(end - begin - i, W)});
          }
        }
      }
    }
    return found;
  }

  // A few channels at a time, so that their part of the panel stays in the first cache.
  void operator()(const Matrix& to, int64_t first) const {
    const int64_t span = weight.size[2] * weight.size[3] * to.column_step, step = problem.step[1] * image.stride[3];
    const Matrix channels{image.data, Type(problem.dtype), image.size[1], W, image.stride[1], step};
    const std::vector<Stretch> all = stretches(to, first);
    for (int64_t top = 0; top < channels.rows; top += 8) {
      const int64_t count = std::min<int64_t>(channels.rows - top, 8);
      float* panel = to.at(0) + top * span;
      std::memset(panel, 0, 4 * count * span);
      for (const Stretch stretch : all) {
        Matrix from = channels.row_range(top, count);
        from.data += stretch.from * from.itemsize();
        auto copy = [&](auto get) {
          for (int64_t i = 0; i < count; i++) store(panel + i * span + stretch.to, get(i, stretch.count), stretch.count);
        };
        if (from.is_float() && step == 1) copy([&](int64_t i, int64_t n) { return load(from.at(i), n); });
        else if (from.is_float() && step == 2) copy([&](int64_t i, int64_t n) { return load_every_other(from.at(i), n); });
        else copy([&](int64_t i, int64_t n) { return from.get(i, 0, n); });
      }
    }
  }
};

inline double convolution_work(const View& out, const View& weight) {
  double work = 1;
  for (int dim = 0; dim < out.rank; dim++) work *= double(out.size[dim]) * (dim ? weight.size[dim] : 1);
  return work;
}

inline void convolution(const Convolution& problem, View out, View image, View weight, const View* bias) {
  bool large = convolution_work(out, weight) > (1 << 18);
  out = with_height(out), image = with_height(image), weight = with_height(weight);
  if (image.size[0] != out.size[0] || image.size[1] != weight.size[1] || weight.size[0] != out.size[1]) {
    refuse("the sizes of a convolution's operands do not match");
  }
  if (out.size[2] > 1 && out.stride[2] != out.size[3]) refuse("a convolution's output has gaps");
  const Type type = Type(problem.dtype);
  int64_t pixels = out.size[2] * out.size[3], channels = out.size[1], depth = 1;
  bool dense = true;
  for (int dim = 3; dim > 0; depth *= weight.size[dim--]) dense &= weight.size[dim] == 1 || weight.stride[dim] == depth;
  Matrix filters{weight.data, type, channels, depth, weight.stride[0], 1};
  Memory memory;
  if (!dense) {
    filters = memory.matrix(channels, depth);
    for (int64_t k = 0; k < depth; k += weight.size[3]) {
      int64_t line = k / weight.size[3], offset = line / weight.size[2] * weight.stride[1] + line % weight.size[2] * weight.stride[2];
      Matrix from{weight.data + offset * weight.itemsize, type, channels, weight.size[3], weight.stride[0], weight.stride[3]};
      assign(filters.column_range(k, weight.size[3]), from);
    }
  }
  for_each(out.size[0], large && out.size[0] % at::get_num_threads() == 0, [&](int64_t batch) {
    Matrix c{out.data + batch * out.stride[0] * out.itemsize, type, pixels, channels, 1, out.stride[1]};
    Matrix start = bias ? Matrix{bias->data, type, pixels, channels, 0, bias->stride[0]} : c;
    Patches patches{problem, image, weight, out, batch};
    share({c, {nullptr, type, pixels, depth, 0, 0}, filters.transposed(), start, 1, bias ? 1.f : 0.f}, large, [&](const Product& part, int64_t top) {
      by_panels(part, [&](const Matrix& to, int64_t first) { patches(to, top + first); });
    });
  });
}

}  // namespace aotmod
