#pragma once

#include "app/cli/command.h"
#include "app/cli/edit_options.h"
#include "app/cli/terminal.h"
#include "engine/messages/checkpoint.h"
#include "engine/service/context.h"

#include <algorithm>

namespace shardscope::cli {

template <class Request>
typename Request::Reply perform(const Request& request) {
    ForegroundTask task;
    CheckpointCache checkpoints;
    Context context{task, checkpoints};
    return handle(request, context);
}

inline Option jsonOption(bool& json) {
    return {"--json", &json, "Print the result as JSON"};
}

inline Option hostOption() {
    return {"--host", OverSsh(), "Do this on another machine, through ssh; all paths are then its own", "HOST"};
}

/// Puts a flag for each parallel axis after the positional arguments.
template <class Request>
std::vector<Option> withDegrees(std::vector<Option> options, Request& request, std::string_view ofWhat) {
    auto place = std::ranges::find_if_not(options, &Option::isPositional);
    forEachDegree(request, [&](const ParallelAxis& axis, std::optional<int>& degree) {
        place =
            options.insert(place, {axis.flag(), &degree, fmt::format("{} of {}", axis.description, ofWhat), "N"}) + 1;
    });
    return options;
}

/// Appends the options that say how to open a checkpoint.
inline std::vector<Option> withOpenOptions(std::vector<Option> options, CheckpointRef& checkpoint) {
    options.push_back(
        {"--with", &checkpoint.otherFolders, "Another folder of the same checkpoint; may be repeated", "DIR"});
    options.push_back({"--rules", &checkpoint.rules, "How tensors are split between tensor-parallel ranks", "FILE"});
    options.push_back({"--names", &checkpoint.names, "The parameter names of each optimizer group, in order", "FILE"});
    options.push_back({"--model", &checkpoint.model,
                       "The model's config.json, its adapter_config.json or their folder, if none lies beside it",
                       "PATH"});
    options.push_back(
        {"--base", &checkpoint.base, "The model that supplies frozen weights which were not saved", "PATH"});
    std::ranges::move(editsFileOptions(checkpoint), std::back_inserter(options));
    return options;
}

} // namespace shardscope::cli
