// A convolution as a product by panels, whose rows are the patches of an image. With few images, oneDNN spends as long
// on changing the layout of the weights as on the sums.
#include <vector>

namespace aotmod {

// One dimension is treated as two, with a height of 1.
inline View with_height(View v) {
  if (v.rank == 3) v.size[3] = v.size[2], v.stride[3] = v.stride[2], v.size[2] = 1, v.stride[2] = v.size[3] * v.stride[3], v.rank = 4;
  return v;
}

// A copy of one image, padded, and with each line dealt out to as many planes as the window's step. For any one place
// in the window, the patches of a line then have their elements side by side.
class Patches {
  const int64_t step_, width_;  // between two lines of patches, and of one
  std::vector<int64_t> places_;  // of each element of the first patch
  Memory memory_;
  Matrix lines_;

 public:
  Patches(const Convolution& problem, const View& image, const View& weight, const View& out, int64_t batch, bool worth_threads)
      : step_(problem.step[0]), width_(out.size[3]) {
    const int64_t *step = problem.step, *padding = problem.padding, *dilation = problem.dilation;
    const int64_t reach = (weight.size[3] - 1) * dilation[1], planes = std::min(step[1], reach + 1);
    const int64_t height = (out.size[2] - 1) * step[0] + (weight.size[2] - 1) * dilation[0] + 1, width = width_ + reach / step[1];
    const int64_t count = image.size[1] * planes * height;
    lines_ = memory_.matrix(W + count + W, width).row_range(W, count);  // with room for a whole vector around any element
    std::memset(lines_.at(count), 0, 4 * W);
    for_each(image.size[1] * planes, worth_threads, [&](int64_t plane) {
      const int64_t shift = plane % planes - padding[1], begin = std::max<int64_t>(0, -floor_div(shift, step[1]));
      const int64_t columns = std::min(width, floor_div(image.size[3] - 1 - shift, step[1]) + 1) - begin;
      const int64_t rows = std::min(image.size[2], height - padding[0]);
      const int64_t first = batch * image.stride[0] + plane / planes * image.stride[1] + (shift + begin * step[1]) * image.stride[3];
      std::memset(lines_.at(plane * height), 0, 4 * height * width);
      if (rows <= 0 || columns <= 0) return;
      const Matrix from{image.data + first * image.itemsize, Type(problem.dtype), rows, columns, image.stride[2], step[1] * image.stride[3]};
      assign(lines_.row_range(plane * height + padding[0], rows).column_range(begin, columns), from);
    });
    for (int64_t channel = 0; channel < image.size[1]; channel++) {
      for (int64_t y = 0; y < weight.size[2] * dilation[0]; y += dilation[0]) {
        for (int64_t x = 0; x <= reach; x += dilation[1]) places_.push_back(((channel * planes + x % step[1]) * height + y) * width + x / step[1]);
      }
    }
  }

  // It fills whole vectors. Where one goes on to a further line of patches, the rest of its lanes are filled again.
  void pack(const Matrix& to, int64_t first) const {
    const int64_t depth = places_.size(), span = to.column_step;
    auto source = [&](int64_t patch) { return lines_.at((first + patch) / width_ * step_) + (first + patch) % width_; };
    const int64_t second = std::min<int64_t>(W, span - W), third = span - W;  // a narrow panel repeats its last vector
    const float* from[] = {source(0), source(second), source(third)};
    for (int64_t top = 0; top < depth; top += 128) {  // so that this part of the panel stays in the first cache
      const int64_t *places = places_.data() + top, count = std::min<int64_t>(depth - top, 128);
      float* const panel = to.at(0, top);
      for (int64_t k = 0; k < count; k++) {
        Floats a = load(from[0] + places[k]), b = load(from[1] + places[k]), c = load(from[2] + places[k]);
        store(panel + k * span, a), store(panel + k * span + second, b), store(panel + k * span + third, c);
      }
      for (int64_t patch = width_ - first % width_; patch < to.rows; patch += width_) {
        const int64_t lane = patch % W;
        const float* line = source(patch) - lane;
        float* at = panel + patch - lane;
        const Ints done = first_lanes(lane);
        for (int64_t k = 0; lane && k < count; k++) store(at + k * span, done ? load(at + k * span) : load(line + places[k]));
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
  auto is_plain = [&](int dim) { return weight.size[2 + dim] == 1 && problem.step[dim] == 1 && problem.padding[dim] == 0; };
  const bool is_pointwise = is_plain(0) && is_plain(1) && image.stride[3] == 1 && image.stride[2] == image.size[3];
  for_each(out.size[0], large && out.size[0] % at::get_num_threads() == 0, [&](int64_t batch) {
    Matrix c{out.data + batch * out.stride[0] * out.itemsize, type, pixels, channels, 1, out.stride[1]};
    Matrix start = bias ? Matrix{bias->data, type, pixels, channels, 0, bias->stride[0]} : c;
    Product p{c, {nullptr, type, pixels, depth, 0, 0}, filters.transposed(), start, 1, bias ? 1.f : 0.f};
    if (is_pointwise) {
      p.a = {image.data + batch * image.stride[0] * image.itemsize, type, pixels, depth, 1, image.stride[1]};
      return multiply(p);
    }
    const Patches patches(problem, image, weight, out, batch, large);
    share(p, large, [&](const Product& part, int64_t top) {
      by_panels(part, [&](const Matrix& to, int64_t first) { patches.pack(to, top + first); });
    });
  });
}

}  // namespace aotmod
