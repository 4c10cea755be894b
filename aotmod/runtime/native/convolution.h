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
  std::vector<std::pair<int64_t, int64_t>> inside;  // for each column of the window: the range of x that finds it in the image

  // For one place in the window, the patches in some lanes of a vector have their elements at even steps in the image.
  struct Stretch {
    int64_t to, from;  // of the vector's first lane, in elements, for the first channel
    int begin, end;
  };
  std::vector<Stretch> stretches;

  Patches(const Convolution& problem, const View& image, const View& weight, const View& out, int64_t batch)
      : problem(problem), image(image), weight(weight), out(out), batch(batch) {
    for (int64_t column = 0; column < weight.size[3]; column++) {
      int64_t start = column * problem.dilation[1] - problem.padding[1], step = problem.step[1];
      inside.emplace_back(std::max<int64_t>(0, -floor_div(start, step)), std::min(out.size[3], floor_div(image.size[3] - 1 - start, step) + 1));
    }
  }

  // Each vector gets one at least, and those of a vector follow each other.
  void find_stretches(const Matrix& to, int64_t first) {
    auto& [_, step, padding, dilation] = problem;
    stretches.clear();
    for (int64_t patch = 0; patch < to.rows; patch += W) {
      const int64_t count = std::min<int64_t>(to.rows - patch, W), top = (first + patch) / out.size[3], left = (first + patch) % out.size[3];
      for (int64_t column = 0; column < weight.size[3]; column++) {
        auto [lowest, beyond] = inside[column];
        for (int64_t row = 0; row < weight.size[2]; row++) {
          const int64_t place = (row * weight.size[3] + column) * to.column_step + patch, before = stretches.size();
          for (int64_t y = top, x = left; x + count > 0; y++, x -= out.size[3]) {  // lane 0 would be at this x
            int64_t line = y * step[0] + row * dilation[0] - padding[0], start = x * step[1] + column * dilation[1] - padding[1];
            int64_t begin = std::max<int64_t>(lowest - x, 0), end = std::min(beyond - x, count);
            if (line < 0 || line >= image.size[2] || begin >= end) continue;
            stretches.push_back({place, batch * image.stride[0] + line * image.stride[2] + start * image.stride[3], int(begin), int(end)});
          }
          if (stretches.size() == before) stretches.push_back({place, 0, 0, 0});
        }
      }
    }
  }

  // A few channels at a time, so that their part of the panel stays in the first cache.
  void operator()(const Matrix& to, int64_t first) {
    const int64_t span = weight.size[2] * weight.size[3] * to.column_step, step = problem.step[1] * image.stride[3];
    const Matrix channels{image.data, Type(problem.dtype), image.size[1], W, image.stride[1], step};
    find_stretches(to, first);
    for (int64_t top = 0; top < channels.rows; top += 8) {
      const int64_t count = std::min<int64_t>(channels.rows - top, 8);
      int64_t last = -1;
      for (const Stretch stretch : stretches) {
        Matrix from = channels.row_range(top, count);
        from.data += stretch.from * from.itemsize();
        float* panel = to.at(0) + top * span + stretch.to;
        const Ints lanes = first_lanes(stretch.end) & ~first_lanes(stretch.begin);
        auto copy = [&, is_first = std::exchange(last, stretch.to) != stretch.to](auto get) {
          for (int64_t i = 0; is_first && i < count; i++) store(panel + i * span, get(i));
          for (int64_t i = 0; !is_first && i < count; i++) store(panel + i * span, lanes ? get(i) : load(panel + i * span));
        };
        if (from.is_float() && step == 1) {
          copy([&](int64_t i) { return load_lanes(from.at(i), lanes); });
        } else if (from.is_float() && step == 2) {
          auto spread = [&](int skipped) { return first_lanes(2 * stretch.end - 1 - skipped) & ~first_lanes(2 * stretch.begin - skipped); };
          const Ints low = spread(0), high = spread(W);
          copy([&](int64_t i) { return SHUFFLE(load_lanes(from.at(i), low), load_lanes(from.at(i) + W, high), EVEN_LANES); });
        } else {
          copy([&](int64_t i) {
            float shifted[2 * W] = {};
            store(shifted + stretch.begin, from.get(i, stretch.begin, stretch.end - stretch.begin));
            return load(shifted);
          });
        }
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
    share({c, {nullptr, type, pixels, depth, 0, 0}, filters.transposed(), start, 1, bias ? 1.f : 0.f}, large, [&](const Product& part, int64_t top) {
      Patches patches(problem, image, weight, out, batch);
      by_panels(part, [&](const Matrix& to, int64_t first) { patches(to, top + first); });
    });
  });
}

}  // namespace aotmod
