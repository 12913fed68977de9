#pragma once

#include <type_traits>

#include "device/launch.cuh"

// Programmatic dependent launch: on Hopper, a kernel may start while the one before it in the
// stream still runs. In code for earlier cards, the two calls for kernels do nothing.
namespace merganser::device {

// Lets the next kernel start once every block has called this or ended.
__device__ inline void allow_dependent_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended and its writes are visible. Some thread of a dependent
// kernel must call it, or what follows in the stream could overtake that kernel.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel built for sm_90, without clusters.
template <typename... Parameters>
void launch_dependent(void (*kernel)(Parameters...), const LaunchShape& shape,
                      const Context& context,
                      const std::type_identity_t<Parameters>&... arguments) {
  detail::with_config(kernel, shape, context, [&](cudaLaunchConfig_t config) {
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &early;
    config.numAttrs = 1;
    gpu::check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  });
}

}  // namespace merganser::device
