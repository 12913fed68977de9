#pragma once

// CUTLASS's headers, made to encode their tensor maps through gpu::encode_tensor_map. Their own
// way prints a failure and launches regardless, and before 4.4 it lacks a workaround for Blackwell.

#include <cutlass/cuda_host_adapter.hpp>

#include "core/tensor_map.h"

namespace cutlass {
using merganser::gpu::encode_tensor_map;
}
#define call_cuTensorMapEncodeTiled encode_tensor_map

// The order matters to CUTLASS.
// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

#undef call_cuTensorMapEncodeTiled
