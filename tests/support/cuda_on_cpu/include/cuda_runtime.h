// As much of CUDA's language and runtime as csrc/ uses, for a host compiler. machine.cpp runs the threads.
#pragma once

#include <math.h>
#include <string.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __CUDA_ARCH_LIST__ 0

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDevice = 101,
  cudaErrorNoKernelImageForDevice = 209,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal = 0, cudaStreamCaptureModeRelaxed = 2 };
constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

struct cudaFuncAttributes {
  int ptxVersion = 90;
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
#define CUDART_VERSION 13000
cudaError_t cudaDriverGetVersion(int* version);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, uint64_t flags);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int bits);

namespace cuda_on_cpu {

using Kernel = void (*)();
using Invoke = void (*)(Kernel kernel, void** arguments);

cudaError_t find_kernel();
cudaError_t allow_shared_bytes(Kernel kernel, int bytes);
cudaError_t launch(Kernel kernel, Invoke invoke, void** arguments, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream);

// Does the work on the stream now or, if that is being captured, on the stream of each replay.
cudaError_t submit(cudaStream_t stream, std::function<cudaError_t(cudaStream_t)> work);

template <class... Arguments, size_t... kIndices>
void unpack(void (*kernel)(Arguments...), void** arguments, std::index_sequence<kIndices...>) {
  kernel(*static_cast<Arguments*>(arguments[kIndices])...);
}

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace cuda_on_cpu

template <class Function>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Function*) {
  return cuda_on_cpu::find_kernel();
}

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute, int bytes) {
  return cuda_on_cpu::allow_shared_bytes(reinterpret_cast<cuda_on_cpu::Kernel>(kernel), bytes);
}

template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               const Arguments&... arguments) {
  using namespace cuda_on_cpu;
  static_assert((sizeof(Arguments) + ... + 0) <= 4096, "a kernel's arguments are limited to 4 KB");
  const Invoke invoke = [](Kernel erased, void** values) {
    unpack(reinterpret_cast<decltype(kernel)>(erased), values, std::index_sequence_for<Arguments...>{});
  };
  return submit(config->stream, [=, shape = *config](cudaStream_t stream) {
    void* values[] = {const_cast<Arguments*>(&arguments)...};
    return launch(reinterpret_cast<Kernel>(kernel), invoke, values, shape.gridDim, shape.blockDim,
                  shape.dynamicSmemBytes, stream);
  });
}

template <class Value>
Value __ldcg(const Value* address) {
  return *address;
}

template <class Value>
void __stwb(Value* address, Value value) {
  *address = value;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf  // which glibc declares, but does not export
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline float __uint_as_float(unsigned bits) { return cuda_on_cpu::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return cuda_on_cpu::bits_as<unsigned>(value); }
