#pragma once

#include <type_traits>

#include "device/launch.cuh"

// Programmatic dependent launch: on Hopper, a kernel may start while the one before it in the
// stream still runs. In code for earlier cards, the calls for kernels do nothing.
//
// A portable .cu file that includes this header itself is compiled from Hopper's PTX for Hopper.
namespace merganser::device {

// Lets the next kernel start once every block has called this or ended.
__device__ inline void allow_dependent_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended and its writes are visible. Some thread of a dependent
// kernel must call it, or what follows in the stream could overtake that kernel. Until then any
// operand may still be written, a weight too, so a kernel can only prefetch into L2.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The first statement of a kernel that has nothing to do before its inputs exist.
__device__ inline void join_chain() {
  allow_dependent_launch();
  wait_for_previous_kernel();
}

// For a kernel that waits. Code that was not compiled for Hopper cannot, and is launched as usual.
template <bool kPortable = detail::kHasPortableLimits, typename... Parameters>
void launch_dependent(void (*kernel)(Parameters...), const LaunchShape& shape,
                      const Context& context,
                      const std::type_identity_t<Parameters>&... arguments) {
  bool waits = true;
  if constexpr (kPortable) {
    cudaFuncAttributes attributes{};
    gpu::check(cudaFuncGetAttributes(&attributes, kernel), "reading a kernel's target");
    waits = attributes.ptxVersion >= 90;
  }
  detail::with_config<kPortable>(kernel, shape, context, [&](cudaLaunchConfig_t config) {
    cudaLaunchAttribute attributes[]{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                     *config.attrs};
    attributes[0].val.programmaticStreamSerializationAllowed = int{waits};
    config.attrs = attributes;
    ++config.numAttrs;
    gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  });
}

}  // namespace merganser::device
