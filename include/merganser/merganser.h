#pragma once

#include "merganser/context.h"
#include "merganser/convolution.h"
#include "merganser/decode.h"
#include "merganser/delta.h"
#include "merganser/error.h"
#include "merganser/fp8.h"
#include "merganser/gemm.h"
#include "merganser/linear_cross_entropy.h"
#include "merganser/routing.h"
#include "merganser/rowwise.h"
#include "merganser/select.h"
#include "merganser/tensor.h"
