// What the operating system says of memory. Sizes are in bytes.
#pragma once

#include <cstddef>

namespace moespec::ort {

// The machine's memory, or the limit of a control group if that is lower.
double memory_limit();

// How much more this process could hold without swapping, being killed or being refused. 0 if that is
// unknown.
double free_memory();

// Whether a file holds the page of this readable address.
bool is_mapped_from_file(const void* address);

// Takes out of the process those pages of a range that a file holds. They come back if they are read.
void release_file_pages(const void* start, size_t bytes);

}  // namespace moespec::ort
