#pragma once

#include <string_view>
#include <vector>

namespace shardscope {

/// A file of resources/ that `shardscope_embed` compiled into the program.
struct Resource {
    std::string_view name;
    std::string_view content;
};

} // namespace shardscope
