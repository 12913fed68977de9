#pragma once

#include "gemm/dense/sm100/config.h"
#include "gemm/dense/sm100/cutlass.cuh"
#include "gemm/epilogue/activations.cuh"

// The tcgen05 kernel, put together from CUTLASS's collective main loop and epilogue.
namespace merganser::matmul::sm100 {

// An activation for CUTLASS's epilogue that is chosen at run time.
template <typename Fragment>
struct Activate {
  using Arguments = Activation;
  // Or CUTLASS unrolls its loop over a tile, with a copy of every activation in each step.
  static constexpr bool kIsHeavy = true;

  __device__ Fragment operator()(Fragment values, Activation activation) const {
    with_function<false>(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < static_cast<int>(Fragment::kElements); ++i)
        values[i] = function.gate(values[i]).value;
    });
    return values;
  }
};

using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm100;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using TileShape = cute::Shape<cute::Int<kTileRows>, cute::Int<kTileColumns>, cute::Int<kTileK>>;
using ClusterShape = cute::Shape<cute::Int<kClusterBlocks>, cute::_1, cute::_1>;

// aux = alpha acc + beta c + bias, and out = activation(aux). A null bias or aux is left out, and
// so is c when beta is 0.
template <typename Element>
using Operation = cutlass::epilogue::fusion::LinCombPerColBiasEltActAux<
    RowMajor, Activate, /*ElementOutput_=*/Element, /*ElementCompute_=*/float,
    /*ElementAux_=*/Element, /*ElementBias_=*/Element, /*ElementSource_=*/Element,
    /*ElementScalar_=*/float, /*AlignmentAux_=*/kAlignment, /*AlignmentBias_=*/1>;

template <typename Element>
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Sm100, OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto,  //
    float, float,                                     // accumulator, arithmetic
    Element, RowMajor, kAlignment,                    // c
    Element, RowMajor, kAlignment,                    // out
    cutlass::epilogue::TmaWarpSpecialized2Sm, Operation<Element>>::CollectiveOp;

// As many stages as the epilogue leaves room for.
template <typename Element>
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int{
    sizeof(typename Epilogue<Element>::SharedStorage)}>;

// CUTLASS names b's layout as that of a [K, N] matrix.
template <Major kMajor>
using LayoutOfA = std::conditional_t<kMajor == Major::k, RowMajor, ColumnMajor>;
template <Major kMajor>
using LayoutOfB = std::conditional_t<kMajor == Major::k, ColumnMajor, RowMajor>;

template <typename Element, Major kMajorA, Major kMajorB>
using MainLoop = cutlass::gemm::collective::CollectiveBuilder<
    Sm100, OpClassTensorOp,                   //
    Element, LayoutOfA<kMajorA>, kAlignment,  // a
    Element, LayoutOfB<kMajorB>, kAlignment,  // b
    float, TileShape, ClusterShape, Stages<Element>,
    cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>::CollectiveOp;

// The default scheduler has the hardware hand out tiles, and so needs no workspace. This is a type
// of its own to keep the kernel's name short.
template <typename Element, Major kMajorA, Major kMajorB>
struct Tcgen05Kernel
    : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>,
                                           MainLoop<Element, kMajorA, kMajorB>, Epilogue<Element>> {
};

}  // namespace merganser::matmul::sm100
