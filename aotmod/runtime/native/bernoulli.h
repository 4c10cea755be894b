// Draws the mask of a dropout from torch's Mersenne Twister, several words at a time. ATen takes one at a time.
namespace aotmod {

struct PythonGenerator {
  PyObject_HEAD
  at::Generator generator;
};

constexpr int kWords = at::MERSENNE_STATE_N, kLag = at::MERSENNE_STATE_M;
using Words = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));

inline Words& words_at(uint32_t* first) { return *reinterpret_cast<Words*>(first); }

// Replaces the state by the next. Word i depends on old words i and i + 1, and on word i + kLag, which may be new.
inline void twist(std::array<uint32_t, kWords>& state) {
  uint32_t words[2 * kWords];
  std::copy(state.begin(), state.end(), words);
  for (int i = 0; i < kWords; i += 4) {
    const Words next = words_at(words + i + 1), mixed = (words_at(words + i) & at::UMASK) | (next & at::LMASK);
    words_at(words + kWords + i) = words_at(words + i + kLag) ^ (mixed >> 1) ^ (-(next & 1) & at::MATRIX_A);
  }
  std::copy(words + kWords, words + 2 * kWords, state.begin());
}

// Writes the generator's next words. There must be room for three more.
inline void draw_words(at::mt19937_data_pod& engine, uint32_t* drawn, int count) {
  for (int done = 0; done < count;) {
    if (engine.left_ == 1) twist(engine.state_), engine.left_ = kWords + 1, engine.next_ = 0;
    const int taken = std::min(count - done, engine.left_ - 1);
    std::copy_n(engine.state_.begin() + engine.next_, taken, drawn + done);
    done += taken, engine.left_ -= taken, engine.next_ += taken;
  }
  for (int i = 0; i < count; i += 4) {
    Words word = words_at(drawn + i);
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    words_at(drawn + i) = word ^ (word >> 18);
  }
}

// (a new tensor of bools, probability, generator) -> whether it drew. If not, it leaves all as it was.
inline PyObject* bernoulli(PyObject*, PyObject* const* args, Py_ssize_t) {
  return raising([&] {
    const at::Generator& given = reinterpret_cast<PythonGenerator*>(args[2])->generator;
    auto* generator = given.get<at::CPUGeneratorImpl>();
    // A thread that holds the generator may be waiting for the GIL.
    std::unique_lock lock(generator->mutex_, std::try_to_lock);
    if (!lock) return PyBool_FromLong(false);
    at::mt19937 engine = generator->engine();
    at::mt19937_data_pod state = engine.data();
    if (state.left_ > 1 && state.next_ + state.left_ > kWords + 1) return PyBool_FromLong(false);
    bool* mask = static_cast<bool*>(unpack(args[0]).mutable_data_ptr());
    const int64_t count = unpack(args[0]).numel();
    const uint64_t bound = std::ceil(std::ldexp(PyFloat_AsDouble(args[1]), 53));  // a double is 53 bits of two words
    uint32_t drawn[2 * kWords + 3] = {};
    for (int64_t first = 0; first < count; first += kWords) {
      const int part = std::min<int64_t>(count - first, kWords);
      draw_words(state, drawn, 2 * part);
      for (int i = 0; i < part; i++) mask[first + i] = (uint64_t(drawn[2 * i] & 0x1fffff) << 32 | drawn[2 * i + 1]) < bound;
    }
    engine.set_data(state);
    generator->set_engine(engine);
    return PyBool_FromLong(true);
  });
}

}  // namespace aotmod
