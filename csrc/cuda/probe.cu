// Whether this build can run here.
#include "cuda/launch.cuh"

namespace fastrl::gpu {
namespace {

// Compiled for the same architectures as every other kernel.
__global__ void probe() {}

}  // namespace

std::string obstacle() {
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device); error != cudaSuccess)
    return "there is no GPU with a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) + " (" +
           cudaGetErrorString(error) + ")";
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  if (error == cudaSuccess) return "";
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const std::string arch = std::to_string(major * 10 + minor);
  if (major < 8) return "the CUDA kernels need sm_80 or newer, and this GPU is sm_" + arch;
  return std::string("this build has no code that loads on this GPU (") + cudaGetErrorString(error) +
         "): reinstall with FASTRL_CUDA_ARCHS=" + arch;
}

}  // namespace fastrl::gpu
