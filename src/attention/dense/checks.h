#pragma once

#include "attention/dense/problem.h"
#include "core/check.h"
#include "merganser/attention.h"

// From the arguments of attention to its problems.
namespace merganser::attention::dense {

ForwardProblem checked(const Check& check, const AttentionArgs& args);
BackwardProblem checked(const Check& check, const AttentionBackwardArgs& args);

// Under MERGANSER_CHECK=1: the boundaries and the block mask.
void check_contents(const Check& check, const AttentionCommon& args, const Context& context);

// Of the tensors that make a block mask.
void check_contiguous_int32(const Check& check, std::string_view name, const Tensor& tensor);

}  // namespace merganser::attention::dense
