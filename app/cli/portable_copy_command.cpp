#include "app/cli/packaging_commands.h"
#include "engine/support/portable_copy.h"

#include <memory>

namespace shardscope::cli {

Command portableCopyCommand() {
    const auto folder = std::make_shared<std::string>();
    return {"portable-copy", "", {{"DIR", folder.get(), "An empty or new folder"}}, [folder] {
                writePortableCopy(*folder);
                return 0;
            }};
}

} // namespace shardscope::cli
