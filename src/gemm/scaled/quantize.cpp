#include "gemm/scaled/quantize.h"

#include "core/operator.h"
#include "gemm/common/checker.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Granularity> =
    std::to_array<std::string_view>({"tensor", "row", "group", "block"});

namespace fp8 {
namespace {

using namespace matmul;

constexpr std::int64_t kMaxExtent = Product::kMaxExtent;

Sizes scale_sizes(const Sizes& x, Granularity granularity) {
  switch (granularity) {
    case Granularity::tensor: return {};
    case Granularity::row: return x.with_last(1);
    case Granularity::group: return x.with_last(x[-1].blocks_of(kScaleBlock));
    case Granularity::block:
      return x.leading(2, {x[-2].blocks_of(kScaleBlock), x[-1].blocks_of(kScaleBlock)});
  }
  Check("quantize_fp8")
      .fail("granularity", "expected a Granularity, got ", static_cast<int>(granularity));
}

// Under one scale, short rows that follow each other are better taken as a long one.
void join_rows(QuantizeProblem& p) {
  const std::int64_t elements = std::int64_t{p.batches} * p.rows * p.columns;
  const auto is_dense = [&](const View<3>& view) {
    return (p.columns == 1 || view.stride[2] == 1) &&
           (p.rows == 1 || view.stride[1] == p.columns) &&
           (p.batches == 1 || view.stride[0] == std::int64_t{p.rows} * p.columns);
  };
  if (elements > kMaxExtent || !is_dense(p.x) || !is_dense(p.values)) return;
  p.batches = p.rows = 1;
  p.columns = static_cast<int>(elements);
  for (View<3>* view : {&p.x, &p.values}) {
    view->stride[0] = view->stride[1] = 0;
    view->stride[2] = 1;
  }
}

struct Quantize {
  using Args = QuantizeFp8Args;
  using Problem = QuantizeProblem;

  static constexpr std::string_view kName = "quantize_fp8";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::option, "granularity", &Args::granularity),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "values", &Args::values),
      field(Role::output, "scales", &Args::scales),
  };
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "16 elements to a thread, for any strides", nullptr,
       MERGANSER_IF_SM80(run_on_gpu)},
      {"cpu", Tier::cpu, "a scale at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.add("values", out.of(args.x), DType::float8_e4m3fn);
    out.add("scales", scale_sizes(out.of(args.x), args.granularity), DType::float32);
  }

  static Problem check(const Check& check, const Args& args) {
    const Tensor& x = args.x;
    if (args.granularity == Granularity::block && x.rank < 2) check.rank("x", x, 2, "..., M, K");
    if (x.rank == 0) check.rank("x", x, 1, "..., K");
    check.dtype("x", x, kFloatTypes);
    check.that(columns_of(x) <= kMaxExtent, "x", "expected K to be at most ", kMaxExtent, ", got ",
               columns_of(x));
    double batches = 1;
    for (int axis = 0; axis + 2 < x.rank; ++axis) batches *= static_cast<double>(x.shape[axis]);
    const double groups = std::max(batches, 1.0) * std::max<double>(rows_of(x), 1) *
                          std::max<double>(ceil_div<std::int64_t>(columns_of(x), kScaleBlock), 1);
    check.that(groups <= kMaxExtent, "x", "expected at most ", kMaxExtent,
               " groups of up to 128 columns, got shape [", join(shape_of(x)), "]");

    Problem problem{.granularity = args.granularity,
                    .batches = static_cast<int>(batches),
                    .rows = static_cast<int>(rows_of(x)),
                    .columns = static_cast<int>(columns_of(x)),
                    .x = as_rows(check, "x", x),
                    .values = as_rows(check, "values", args.values),
                    .scales = as_rows(check, "scales", args.scales)};
    if (args.granularity == Granularity::tensor) join_rows(problem);
    return problem;
  }

  static std::size_t workspace_size(const Problem& problem) {
    return problem.granularity == Granularity::tensor ? Problem::kMaxPartials * sizeof(float) : 0;
  }
};

}  // namespace
}  // namespace fp8

MERGANSER_OPERATOR_WITH_WORKSPACE(quantize_fp8, fp8::Quantize);

}  // namespace merganser
