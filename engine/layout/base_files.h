#pragma once

// A layout also lists the files of the model that supplies its frozen weights.

#include "engine/layout/layout.h"

namespace shardscope {

inline constexpr std::string_view baseFilePrefix = "the base's ";

inline bool isOfBase(const File& file) {
    return file.name.starts_with(baseFilePrefix);
}

} // namespace shardscope
