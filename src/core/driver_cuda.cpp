#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <string_view>

#include "core/cuda_status.h"
#include "core/driver.h"
#include "core/gpu.h"
#include "core/text.h"
#include "merganser/error.h"

namespace merganser::gpu {
namespace {

// The runtime works with any driver of its own major version.
constexpr int kCudaMajor = CUDART_VERSION / 1000;
constexpr int kOldestDriver = kCudaMajor == 12 ? 525 : 580;

void check_driver(CUresult status, std::string_view action) {
  // The two APIs number their errors alike.
  check(static_cast<cudaError_t>(status), action);
}

// The runtime reports a missing driver, a damaged one and an old one as the same error.
std::optional<std::string> why_insufficient() {
  int version = 0;
  if (cudaDriverGetVersion(&version) == cudaSuccess && version > 0 && version / 1000 < kCudaMajor) {
    return concat("the NVIDIA driver is too old: it supports CUDA ", version / 1000, ".",
                  version % 1000 / 10, ", and this build needs CUDA ", kCudaMajor,
                  ", which is driver ", kOldestDriver, " or later");
  }
  if (void* library = dlopen("libcuda.so.1", RTLD_LAZY)) {
    dlclose(library);
    return concat("the NVIDIA driver is broken, or older than ", kOldestDriver,
                  ": libcuda.so.1 loads, but CUDA cannot use it");
  }
  const std::string error = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread
  // A file that was found is named by its path.
  if (error.starts_with("libcuda.so.1:")) return {};
  return concat("the NVIDIA driver is broken: ", error);
}

}  // namespace

std::optional<std::string> driver_problem() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess || status == cudaErrorNoDevice) return {};
  if (status == cudaErrorInsufficientDriver) return why_insufficient();
  return concat("the NVIDIA driver is broken: ", cudaGetErrorString(status), " (",
                cudaGetErrorName(status), ")");
}

namespace driver {

void* find(const char* name, unsigned version) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault),
        concat("looking up ", name));
  if (function == nullptr) throw CudaError(concat("the driver has no ", name));
  return function;
}

CUcontext current_context() {
  static const auto get = find_as<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent", 4000);
  CUcontext context = nullptr;
  check_driver(get(&context), "reading the current context");
  return context;
}

CUresult set_current_context(CUcontext context) {
  static const auto set = find_as<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent", 4000);
  return set(context);
}

CUcontext context_of_stream(const Context& context) {
  // The later version of this function takes a third argument.
  static const auto get = find_as<PFN_cuStreamGetCtx_v9020>("cuStreamGetCtx", 9020);
  CUcontext found = nullptr;
  check_driver(get(static_cast<CUstream>(context.stream), &found), "reading the stream's context");
  return found;
}

std::uint64_t id_of(CUcontext context) {
  static const auto get = find_as<PFN_cuCtxGetId_v12000>("cuCtxGetId", 12000);
  unsigned long long id = 0;
  check_driver(get(context, &id), "reading a context's id");
  return id;
}

}  // namespace driver
}  // namespace merganser::gpu
