// Divides a backward into blocks and lays out its scratch memory once, so that a call only fills in pointers.
#include <algorithm>
#include <future>

#include "call.cuh"
#include "replays.cuh"

namespace whiten {
namespace {

// Scratch sections start on multiples of this many floats, with at least as many unused between them. The
// tests poison those gaps, so that a kernel cannot stray from one section into the next unnoticed.
constexpr int64_t kSectionGap = 64;

// How many blocks should share the `steps` tiles of samples that each of `jobs` has, if `capacity` blocks run
// at once. A block costs about two steps to start and finish, and a last, partial wave costs a whole one.
int choose_splits(int64_t jobs, int64_t steps, int64_t capacity) {
  const auto time = [&](int64_t splits) {
    return ceil_div(jobs * splits, capacity) * (ceil_div(steps, splits) + 2);
  };
  int best = steps > 0;
  for (const int waves : {1, 2}) {
    const int64_t most = std::min(steps, waves * capacity / jobs);
    if (most < 2) continue;
    const int64_t splits = ceil_div(steps, ceil_div(steps, most));  // the fewest that take no more steps each
    if (time(splits) < time(best)) best = static_cast<int>(splits);
  }
  return best;
}

// Whether every 16-byte piece of a tile is contiguous, and aligned if the tensor's first element is.
bool suits_vectors(const Call& call, const Strides& strides) {
  const auto [outer, channel, inner] = strides;
  const auto whole = [&](int64_t count) { return count % (call.dtype == Dtype::kFloat32 ? 4 : 8) == 0; };
  if (call.channels_last())
    return channel == 1 && whole(outer) && whole(call.band_size) && whole(call.channels);
  return inner == 1 && whole(outer) && whole(channel) && whole(call.inner.value);
}

// Everything in a Call but its addresses.
Call describe_call(const Spec& spec) {
  const Geometry& geometry = spec.geometry;
  if (spec.groups < 1 || spec.size < 1 || geometry.outer < 0 || geometry.inner < 0 ||
      spec.multiprocessors < 1) {
    throw std::invalid_argument("whiten: a backward needs at least one channel and one multiprocessor");
  }
  if (int64_t{geometry.outer} * geometry.inner > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("whiten: the CUDA backward takes fewer than 2^31 samples");
  }
  if (spec.tile != 0 && spec.tile != 32 && spec.tile != 64) {
    throw std::invalid_argument("whiten: tile must be 32 or 64, or 0 for the default");
  }
  if (spec.steps.size() > kMostSteps) throw std::invalid_argument("whiten: too many Newton-Schulz steps");
  Call call = {};
  call.solver = spec.solver;
  call.activation = spec.activation;
  call.dtype = spec.dtype;
  call.T = static_cast<int>(spec.steps.size());
  std::copy(spec.steps.begin(), spec.steps.end(), call.steps);
  call.groups = spec.groups;
  call.channels = spec.groups * spec.size;
  call.size = Divisor::of(spec.size);
  call.inner = Divisor::of(std::max(geometry.inner, 1));
  call.samples = geometry.outer * geometry.inner;
  call.ld = spec.ld;
  call.width = spec.width;
  call.needs_dx = spec.needs_dx;
  call.needs_dweight = spec.needs_dweight;
  call.needs_dbias = spec.needs_dbias;
  call.dense_affine = spec.dense_affine;
  call.batch_centred = spec.solver != Solver::kRunning && (!spec.synchronised || spec.needs_dx);
  call.weight.dtype = call.dweight.dtype = spec.weight_dtype;
  call.bias.dtype = call.dbias.dtype = spec.bias_dtype;

  call.band_size = std::clamp(kTile / spec.size, 1, spec.groups) * spec.size;
  call.bands = ceil_div(call.channels, call.band_size);
  call.chunks = ceil_div(call.band_size, kTile);

  // Large tiles halve the traffic from L2, so they win once there are enough of them to fill the GPU.
  call.tile = 64;
  if (int64_t{call.groups} * call.upper_tiles() < spec.multiprocessors) call.tile = 32;
  if (spec.tile) call.tile = spec.tile;

  if (spec.sample_side) {
    // Splitting the depth of S costs a launch, which fewer than 512 channels a block would not repay.
    const int64_t idle = spec.multiprocessors / (int64_t{call.groups} * call.upper_tiles());
    call.moment_splits = static_cast<int>(std::max<int64_t>(std::min<int64_t>(idle, call.width / 512), 1));
  } else {
    const int64_t capacity = kResidentStreamBlocks * spec.multiprocessors;
    const int64_t columns = int64_t{call.bands} * call.chunks;
    call.moment_splits = choose_splits(columns * call.chunks, call.sample_tiles(), capacity);
    call.apply_splits = choose_splits(columns, call.sample_tiles(), capacity);
  }

  const auto tensor = [&](const Strides& strides) {
    return Tensor{nullptr, strides[0], strides[1], strides[2], suits_vectors(call, strides)};
  };
  call.dy = tensor(geometry.dy_strides);
  call.x = tensor(geometry.x_strides);
  call.dx = call.gated = tensor(geometry.dx_strides);
  return call;
}

bool needs_moments(const Call& call) {
  return call.solver != Solver::kRunning || call.needs_dweight || call.needs_dbias;
}

// Points each section that the call uses at `take(name, length)`.
template <class Take>
Scratch carve_scratch(const Spec& spec, const Call& call, Take take) {
  Scratch scratch = {};
  const int64_t channels = call.channels, stack = call.stack_size();
  const bool iterates = call.iterated() && call.needs_dx;
  const auto take_moments = [&](const char* name) {
    float* C = take(name, channels * (spec.size + 2));
    return Moments{C, C + channels * spec.size, C + channels * (spec.size + 1)};
  };

  if (spec.sample_side) {
    const int64_t wide = int64_t{call.groups} * call.ld * call.width;
    scratch.dYc = take("dYc", wide);
    scratch.G = take("G", wide);
    scratch.V = take("V", wide);
    scratch.dweight_parts = take("dweight_parts", wide / call.tile);
    if (iterates && call.moment_splits > 1) scratch.partials = take("partials", call.moment_splits * stack);
  } else if (needs_moments(call)) {
    const int64_t blocks = int64_t{call.bands} * call.chunks * call.chunks * call.moment_splits;
    scratch.partials = take("partials", blocks * kPartialSize);
    scratch.local = take_moments("moments");
    scratch.total = spec.synchronised && call.batch_centred ? take_moments("exchange") : scratch.local;
    scratch.dy_mean = take("dy_mean", channels);
    scratch.offset = take("offset", channels);
  }
  if (call.diagonal_B()) scratch.B = take("B", channels);
  if (call.full_B() && call.needs_dx) scratch.B = take("B", stack);
  if (iterates && call.dense_affine) scratch.H = take("H", channels * spec.size);
  if (iterates && call.tiled()) {
    scratch.S = take("S", stack);
    scratch.traces = take("traces", int64_t{call.groups} * call.upper_tiles());
    if (call.T > 1) {
      scratch.dQ = take("dQ", stack);
      scratch.dM[0] = take("dM0", stack);
      scratch.dP[0] = take("dP0", stack);
    }
    if (call.T > 2) {
      scratch.dM[1] = take("dM1", stack);
      scratch.dP[1] = take("dP1", stack);
    }
  }
  return scratch;
}

// Where the section after one of `length` floats starts, from the start of that one.
int64_t section_stride(int64_t length) { return (ceil_div(length, kSectionGap) + 1) * kSectionGap; }

constexpr std::pair<const char*, const float* State::*> kStateSections[] = {
    {"shift", &State::shift}, {"delta", &State::delta}, {"count", &State::count}, {"K", &State::K},
    {"tau", &State::tau},     {"M", &State::M},         {"P", &State::P},         {"Q", &State::Q},
    {"W", &State::W},         {"s", &State::s}};

float* floats_at(uintptr_t address, int64_t offset) {
  return reinterpret_cast<float*>(address + offset * sizeof(float));
}

__global__ void probe_kernel() {}

}  // namespace

struct Plan::Impl {
  Spec spec;
  Call blank;
  std::vector<std::pair<const float* State::*, int64_t>> state_offsets;
  std::map<std::string, Span> scratch_sections;
  int64_t scratch_size = 0;
  Replays replays;

  explicit Impl(const Spec& given) : spec(given), blank(describe_call(given)) {
    for (const auto& [name, field] : kStateSections) {
      if (spec.state.count(name)) state_offsets.emplace_back(field, spec.state.at(name));
    }
    carve_scratch(spec, blank, [&](const char* name, int64_t length) {
      scratch_sections[name] = {scratch_size, length};
      return floats_at(0, std::exchange(scratch_size, scratch_size + section_stride(length)));
    });
  }

  std::vector<Launch> rehearse(bool grants) const {
    std::vector<Launch> launches;
    Queue rehearsal(launches, grants);
    enqueue({}, ~0, rehearsal);
    return launches;
  }

  Call bind(const Addresses& addresses) const {
    Call call = blank;
    const auto point = [](Tensor& tensor, uintptr_t address) {
      tensor.data = reinterpret_cast<void*>(address);
      tensor.vectorised = tensor.vectorised && address % 16 == 0;
    };
    point(call.dy, addresses.dy);
    point(call.x, addresses.x);
    point(call.dx, addresses.dx);
    point(call.gated, addresses.gated);
    call.weight.data = reinterpret_cast<void*>(addresses.weight);
    call.bias.data = reinterpret_cast<void*>(addresses.bias);
    call.dweight.data = reinterpret_cast<void*>(addresses.dweight);
    call.dbias.data = reinterpret_cast<void*>(addresses.dbias);
    for (const auto& [field, offset] : state_offsets) call.state.*field = floats_at(addresses.state, offset);
    int64_t used = 0;
    call.scratch = carve_scratch(spec, call, [&](const char*, int64_t length) {
      return floats_at(addresses.scratch, std::exchange(used, used + section_stride(length)));
    });
    return call;
  }

  void enqueue(const Addresses& addresses, int stages, Queue& queue) const {
    Call call = bind(addresses);
    if (spec.sample_side) return enqueue_sample_side(call, queue);
    const bool gates = stages & kGradActivation && call.activation != Activation::kNone;
    const bool sums = stages & kGradMoments && needs_moments(call),
               gates_in_moments = gates && sums && !call.tiled();
    if (gates_in_moments) enqueue_moments(call, true, queue);
    if (gates && !gates_in_moments) enqueue_gate(call, queue);
    if (gates) call.dy = call.gated;
    if (sums && !gates_in_moments) enqueue_moments(call, false, queue);
    if (stages & kGradAffine && needs_moments(call)) enqueue_solve(call, queue);  // a fused solver's B too
    if (stages & kGradApply && call.needs_dx) enqueue_apply(call, queue);
  }
};

Plan::Plan(const Spec& spec) : impl_(std::make_unique<Impl>(spec)) {
  const DeviceGuard guard(spec.device);
  impl_->rehearse(true);
}

Plan::Plan(const Plan& sibling, const Geometry& geometry) {
  Spec spec = sibling.impl_->spec;
  spec.geometry = geometry;
  impl_ = std::make_unique<Impl>(spec);
}

Plan::~Plan() = default;

void Plan::run(const Addresses& addresses, uintptr_t stream, int stages) const {
  if (addresses.state % 16 || addresses.scratch % 16) {
    throw std::invalid_argument("whiten: the saved state and the scratch memory must be 16-byte aligned");
  }
  const DeviceGuard guard(impl_->spec.device);
  const Launching& launching = impl_->spec.launching;
  const auto enqueue = [&](cudaStream_t target) {
    Queue queue(target, launching.overlap);
    impl_->enqueue(addresses, stages, queue);
  };
  const auto target = reinterpret_cast<cudaStream_t>(stream);
  if (!launching.replay) return enqueue(target);
  const auto [dy, x, weight, bias, state, scratch, dx, dweight, dbias, gated] = addresses;
  const uint64_t which = stages;
  impl_->replays.run({dy, x, weight, bias, state, scratch, dx, dweight, dbias, gated, which}, target,
                     enqueue);
}

const std::map<std::string, Span>& Plan::scratch_sections() const { return impl_->scratch_sections; }
int64_t Plan::scratch_size() const { return impl_->scratch_size; }

std::vector<Launch> rehearse(const Spec& spec) { return Plan::Impl(spec).rehearse(false); }

std::vector<std::string> architectures() {
  std::vector<std::string> names;
  for (int code : {__CUDA_ARCH_LIST__}) names.push_back("sm_" + std::to_string(code / 10));
  return names;
}

std::pair<int, int> cuda_versions() {
  int driver;
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  return {driver, CUDART_VERSION};
}

int exchange_capture_mode(int mode) {
  auto exchanged = static_cast<cudaStreamCaptureMode>(mode);
  check(cudaThreadExchangeStreamCaptureMode(&exchanged), "cudaThreadExchangeStreamCaptureMode");
  return exchanged;
}

std::string probe(int device) {
  // On a thread of its own, because going back to the caller's device would create a context there.
  const auto ask = [device] {
    cudaFuncAttributes attributes;
    cudaError_t error = cudaSetDevice(device);
    if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, probe_kernel);
    return error == cudaSuccess ? std::string() : describe(error);
  };
  return std::async(std::launch::async, ask).get();
}

bool can_overlap(int device) {
  constexpr int kHopper = 90, kFirstDriverToCaptureThem = 12030;
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  int driver;
  check(cudaFuncGetAttributes(&attributes, probe_kernel), "cudaFuncGetAttributes");
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  return attributes.ptxVersion >= kHopper && driver >= kFirstDriverToCaptureThem;
}

}  // namespace whiten
