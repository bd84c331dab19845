#pragma once

// A config can stand where a checkpoint's path does, for the requests that read no values: it then names the checkpoint
// that the run would save.

#include "engine/support/fields.h"

namespace shardscope {

struct PlannedRun {
    /// What to call it.
    std::string title;
    Json config;
    int ranks = 1;
    SHARDSCOPE_FIELDS(title, config, ranks)
};

inline std::string pathOf(const PlannedRun& run) {
    return toText(Json::Object{{"planned_run", toJson(run)}});
}

inline bool isPlannedRun(std::string_view path) {
    return path.starts_with(R"({"planned_run":)");
}

} // namespace shardscope
