#pragma once

namespace merganser::attention::dense::portable {

// Of the RowTerms' strips: a multiple of the queries that a strip of keys takes at a time.
inline constexpr int kTermsHeight = 64;

}  // namespace merganser::attention::dense::portable
