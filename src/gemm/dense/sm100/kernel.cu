// Products on B200 and B300. This is compiled and its machine code checked, but no card has run it.
#include "device/launch.cuh"
#include "gemm/dense/sm100/collectives.cuh"

namespace merganser::matmul {
namespace sm100 {
namespace {

// The strides of rows, columns and batches, with the contiguous axis known to the compiler.
template <Major kMajor = Major::k>
auto strides(const Matrix& matrix, const Product& p) {
  const std::int64_t batch = batch_stride(matrix, p).value_or(0);
  if constexpr (kMajor == Major::k) {
    return cute::make_stride(matrix.stride[kRowAxis], cute::_1{}, batch);
  } else {
    return cute::make_stride(cute::_1{}, matrix.stride[kColumnAxis], batch);
  }
}

template <typename Element>
Epilogue<Element>::Arguments epilogue_arguments(const Product& p, const Fusion& f) {
  const Affine& affine = f.affine;
  // CUTLASS makes a tensor map of c even when it will not read it.
  const Matrix& c = affine.c ? affine.c : f.out;
  return {.thread = {.alpha = affine.alpha,
                     .beta = affine.c ? affine.beta : 0.0F,
                     .bias_ptr = affine.bias.at<Element>(),
                     .dBias = {cute::_0{}, cute::_1{}, cute::get<2>(strides(affine.bias, p))},
                     .activation = f.activation,
                     .aux_ptr = f.pre_activation.at<Element>(),
                     .dAux = strides(f.pre_activation, p)},
          .ptr_C = c.at<Element>(),
          .dC = strides(c, p),
          .ptr_D = f.out.at<Element>(),
          .dD = strides(f.out, p)};
}

template <typename Element, Major kMajorA, Major kMajorB>
void launch(const Product& p, const Fusion& f, const Context& context) {
  using Kernel = Tcgen05Kernel<Element, kMajorA, kMajorB>;
  const typename Kernel::Arguments arguments{
      .mode = cutlass::gemm::GemmUniversalMode::kGemm,
      .problem_shape = {p.m, p.n, p.k, static_cast<int>(batch_count(p))},
      .mainloop = {.ptr_A = p.a.at<Element>(),
                   .dA = strides<kMajorA>(p.a, p),
                   .ptr_B = p.b.at<Element>(),
                   .dB = strides<kMajorB>(p.b, p)},
      .epilogue = epilogue_arguments<Element>(p, f),
      .hw_info = {.device_id = context.device.index}};
  if (!Kernel::can_implement(arguments) || Kernel::get_workspace_size(arguments) != 0) {
    throw Unsupported(concat("CUTLASS declines the product of M = ", p.m, ", N = ", p.n,
                             " and K = ", p.k, ", or wants a workspace for it"));
  }
  const auto parameters = Kernel::to_underlying_arguments(arguments, /*workspace=*/nullptr);
  device::launch(cutlass::device_kernel<Kernel>,
                 {.blocks = Kernel::get_grid_shape(parameters),
                  .threads = Kernel::get_block_shape(),
                  .shared_bytes = Kernel::SharedStorageSize,
                  .cluster_blocks = kClusterBlocks},
                 context, parameters);
}

template <typename Element>
auto launcher(const Product& p) {
  using enum Major;
  const bool b_along_k = major_of(p.b, p.n, p.k) == k;
  if (major_of(p.a, p.m, p.k) == k)
    return b_along_k ? &launch<Element, k, k> : &launch<Element, k, mn>;
  return b_along_k ? &launch<Element, mn, k> : &launch<Element, mn, mn>;
}

}  // namespace
}  // namespace sm100

template <>
void multiply<Tier::sm100>(const Product& product, const Fusion& fusion, const Context& context) {
  if (product.empty()) return;
  const auto launch = product.a.dtype == DType::bfloat16
                          ? sm100::launcher<cutlass::bfloat16_t>(product)
                          : sm100::launcher<cutlass::half_t>(product);
  launch(product, fusion, context);
}

}  // namespace merganser::matmul
