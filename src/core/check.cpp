#include "core/check.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/contents.h"
#include "core/gpu.h"
#include "core/view.h"

namespace merganser {
namespace {

std::string shape_text(const Tensor& tensor) {
  return concat("[", join(std::span(tensor.shape.data(), tensor.rank)), "]");
}

std::string strides_text(const Tensor& tensor) {
  return concat("[", join(std::span(tensor.strides.data(), tensor.rank)), "]");
}

struct ByteRange {
  std::byte* begin;
  std::byte* end;
};

ByteRange bytes_spanned(const Tensor& tensor) {
  auto* data = static_cast<std::byte*>(tensor.data);
  ByteRange range{.begin = data, .end = data + size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const auto reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

// Whether, of every `period` bytes, each has a part that the other lacks.
bool alternate(Tensor a, Tensor b, std::int64_t period) {
  for (Tensor* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank; ++axis) {
      if (tensor->strides[axis] * size_of(tensor->dtype) % period == 0) tensor->shape[axis] = 1;
    }
  }
  ByteRange low = bytes_spanned(a);
  ByteRange high = bytes_spanned(b);
  if (high.begin < low.begin) std::swap(low, high);
  return low.end <= high.begin && high.end - low.begin <= period;
}

// Two pools may each have a part of every page, and keys and values a part of every row.
bool interleave(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < std::min(a.rank, b.rank); ++axis) {
    const std::int64_t period = a.strides[axis] * size_of(a.dtype);
    if (period > 0 && period == b.strides[axis] * size_of(b.dtype) && alternate(a, b, period))
      return true;
  }
  return false;
}

bool is_broadcast(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) return true;
  }
  return false;
}

bool contents_are_checked() {
  const char* setting = std::getenv("MERGANSER_CHECK");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace

std::vector<std::int64_t> entries_to_check(const Tensor& tensor, const Context& context) {
  if (!contents_are_checked() || tensor.numel() == 0) return {};
  View<1> flat;
  flat.data = tensor.data;
  flat.dtype = tensor.dtype;
  flat.stride[0] = 1;
  std::vector<std::byte> copy;
  if (context.device.type == DeviceType::cuda) {
    // A captured call has no contents yet.
    if (gpu::is_capturing(context)) return {};
    const ByteRange range = bytes_spanned(tensor);
    copy = gpu::download({range.begin, range.end}, context);
    flat.data = copy.data() + (static_cast<std::byte*>(tensor.data) - range.begin);
  }
  std::vector<std::int64_t> entries(tensor.numel());
  for (std::int64_t i = 0; i < tensor.numel(); ++i) {
    std::int64_t offset = 0;
    std::int64_t rest = i;
    for (int axis = tensor.rank - 1; axis >= 0; rest /= tensor.shape[axis--])
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
    entries[i] = load_index(flat, offset);
  }
  return entries;
}

void Check::rank(std::string_view argument, const Tensor& tensor, int rank,
                 std::string_view axes) const {
  if (tensor.rank == rank) return;
  fail(argument, "expected shape [", axes, "], got ", shape_text(tensor));
}

void Check::shape(std::string_view argument, const Tensor& tensor,
                  std::span<const std::int64_t> shape, std::string_view axes) const {
  if (std::ranges::equal(shape, std::span(tensor.shape.data(), tensor.rank))) return;
  fail(argument, "expected shape [", axes, axes.empty() ? "" : "] = [", join(shape), "], got ",
       shape_text(tensor));
}

void Check::dtype(std::string_view argument, const Tensor& tensor,
                  std::span<const DType> allowed) const {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  fail(argument, "expected dtype ", join(allowed, " or "), ", got ", tensor.dtype);
}

void Check::operand(std::string_view argument, const std::optional<Tensor>& tensor,
                    std::initializer_list<std::int64_t> sizes, std::string_view axes,
                    std::span<const DType> allowed) const {
  if (!tensor) return;
  shape(argument, *tensor, sizes, axes);
  dtype(argument, *tensor, allowed);
}

void Check::contiguous(std::string_view argument, const Tensor& tensor) const {
  if (tensor.numel() == 0) return;
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride)
      fail(argument, "expected a contiguous tensor, got strides ", strides_text(tensor));
  }
}

std::int64_t Check::merged_stride(std::string_view argument, const Tensor& tensor, int axes) const {
  std::int64_t stride = 0;
  std::int64_t count = 1;
  for (int axis = axes - 1; axis >= 0 && tensor.numel() > 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (count == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * count) {
      fail(argument, "expected its first ", axes, " axes to merge into one, got strides ",
           strides_text(tensor));
    }
    count *= tensor.shape[axis];
  }
  return stride;
}

void Check::memory(std::span<const Operand> operands, Device device) const {
  for (const auto& [name, tensor, written] : operands) {
    that(tensor->device == device, name, "expected device ", device, ", got ", tensor->device);
    if (tensor->numel() == 0) continue;
    that(tensor->data != nullptr, name, "expected memory, got a null pointer");
    that(reinterpret_cast<std::uintptr_t>(tensor->data) % size_of(tensor->dtype) == 0, name,
         "expected a pointer aligned for ", tensor->dtype, ", got ", tensor->data);
    if (!written) continue;
    that(!is_broadcast(*tensor), name, "expected distinct elements, got a stride of 0");
    const ByteRange mine = bytes_spanned(*tensor);
    for (const Operand& other : operands) {
      if (other.tensor == tensor || other.tensor->numel() == 0) continue;
      const ByteRange theirs = bytes_spanned(*other.tensor);
      that(mine.end <= theirs.begin || theirs.end <= mine.begin ||
               interleave(*tensor, *other.tensor),
           name, "expected memory of its own, got memory that overlaps ", other.name);
    }
  }
}

void Check::workspace(const Context& context, std::size_t needed) const {
  if (needed == 0) return;
  const std::size_t given = context.workspace != nullptr ? context.workspace_size : 0;
  that(given >= needed, "workspace", "expected ", needed, " bytes, got ", given);
  that(reinterpret_cast<std::uintptr_t>(context.workspace) % 16 == 0, "workspace",
       "expected a pointer aligned to 16 bytes, got ", context.workspace);
}

void Check::indices(std::string_view argument, const Tensor& tensor, std::int64_t limit,
                    std::int64_t none, const Context& context) const {
  const std::vector<std::int64_t> entries = entries_to_check(tensor, context);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    that((entries[i] >= 0 && entries[i] < limit) || entries[i] == none, argument, "expected entry ",
         i, " in [0, ", limit, ") or ", none, ", got ", entries[i]);
  }
}

void Check::slots(std::string_view argument, const Tensor& tensor, std::int64_t limit,
                  std::optional<std::int64_t> none, const Context& context) const {
  const std::vector<std::int64_t> entries = entries_to_check(tensor, context);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    that(entries[i] < limit || entries[i] == none, argument, "expected entry ", i,
         " below the pool's ", limit, " slots, got ", entries[i]);
  }
}

void Check::boundaries(std::string_view argument, const Tensor& tensor, std::int64_t limit,
                       const Context& context) const {
  const std::vector<std::int64_t> entries = entries_to_check(tensor, context);
  std::int64_t previous = 0;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::int64_t boundary = entries[i];
    that(previous <= boundary && boundary <= limit, argument, "expected entry ", i, " in [",
         previous, ", ", limit, "], got ", boundary);
    previous = boundary;
  }
}

}  // namespace merganser
