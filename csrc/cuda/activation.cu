// The activation's gradient as a pass of its own, where moments.cu cannot do it on the way: a block there
// sees only part of a large group, and evaluation may need no moments at all.
#include "activation.cuh"

namespace whiten {
namespace {

template <class Steps>
struct GateShared {
  typename Steps::Matrix K;
  union {
    typename Steps::Samples x;
    typename Steps::Result z;
  };
};

// A block gates one tile of channels for every `apply_splits`-th tile of samples.
template <class Element, bool kChannelsLast>
__global__ void __launch_bounds__(kStreamThreads, kResidentStreamBlocks)
    gate_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  using Steps = Gate<Element, kChannelsLast>;
  using Share = typename Steps::Share;
  auto& shared = shared_as<GateShared<Steps>>();

  int index = blockIdx.x;
  const int own_chunk = peel(index, call.chunks), band = peel(index, call.bands), first_tile = index;
  const Range outputs = channels_of(call, band, own_chunk);

  Share x, dy;
  for (int tile = first_tile; tile < call.sample_tiles(); tile += call.apply_splits) {
    const Range samples = samples_of(call, tile);
    x.load(call, call.x, samples, channels_of(call, band, 0));
    dy.load(call, call.dy, samples, outputs);
    WarpSum z;
    for (int chunk = 0; chunk < call.chunks; ++chunk) {
      const Range inputs = channels_of(call, band, chunk);
      if (call.chunks > 1 || tile == first_tile)
        stage_matrix<Share>(call, shared.K, call.state.K, inputs, outputs);
      Steps::stage(call, shared.x, x, samples, inputs);
      __syncthreads();
      if (chunk + 1 < call.chunks) x.load(call, call.x, samples, channels_of(call, band, chunk + 1));
      Steps::multiply(call, z, shared.x, shared.K, inputs, outputs);
      __syncthreads();
    }
    shared.z.put(z);
    __syncthreads();
    Steps::gate(call, dy, shared.z, outputs);
    dy.store(call, call.gated, samples, outputs);
    __syncthreads();
  }
}

}  // namespace

void enqueue_gate(const Call& call, Queue& queue) {
  with_stream_format(call, [&](auto element, auto channels_last) {
    using Element = decltype(element);
    constexpr bool kChannelsLast = decltype(channels_last)::value;
    queue.launch("gate", gate_kernel<Element, kChannelsLast>,
                 int64_t{call.bands} * call.chunks * call.apply_splits, kStreamThreads,
                 sizeof(GateShared<Gate<Element, kChannelsLast>>), call);
  });
}

}  // namespace whiten
