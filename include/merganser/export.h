#pragma once

// The library is built with hidden visibility; this marks what it exports.
#define MERGANSER_API __attribute__((visibility("default")))
