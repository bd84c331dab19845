#include "tests/support/conversions.h"

#include "engine/support/error.h"

#include <numeric>

namespace shardscope::testing {

Contents contentsOf(const fs::path& path) {
    Contents contents;
    if (fs::is_regular_file(path))
        contents[""] = readFile(path);
    else if (fs::exists(path))
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path))
            contents[entry.path().lexically_relative(path)] = entry.is_regular_file() ? readFile(entry.path()) : "";
    return contents;
}

fs::path writeLargeCheckpoint(const fs::path& folder) {
    constexpr Index rows = 60;
    constexpr Index columns = 4100;
    constexpr Index bytes = rows * columns * 4;
    Json::Object header;
    Json::Array members;
    for (int layer = 0; layer < 4; ++layer) {
        const std::string name = fmt::format("layers.{}.weight", layer);
        members.emplace_back(name);
        for (const char* prefix : {"", "optimizer.exp_avg.", "optimizer.exp_avg_sq."}) {
            const Index begin = std::ssize(header) * bytes;
            header.emplace_back(prefix + name, Json::Object{{"dtype", "F32"},
                                                            {"shape", Json::Array{rows, columns}},
                                                            {"data_offsets", Json::Array{begin, begin + bytes}}});
        }
    }
    std::vector<float> values(header.size() * rows * columns);
    std::iota(values.begin(), values.end(), 1.0F);
    const std::string note = fmt::format(R"({{"version": 1, "step": 1, "precision": "bfloat16", "groups": [{{"step": 1,
        "hyperparameters": {{"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8}}, "members": {}}}]}})",
                                         toText(members));
    header.emplace_back("__metadata__", Json::Object{{"shardscope", note}});
    const std::string text = toText(header);
    const Index length = std::ssize(text);

    const Scratch scratch;
    const FileHandle file = FileHandle::openToWrite(scratch / "model.safetensors");
    file.writeAt(0, std::as_bytes(std::span(&length, 1)));
    file.writeAt(8, text);
    file.writeAt(8 + length, std::as_bytes(std::span(values)));
    const Outcome outcome =
        runShardscope({"reshape", file.path(), folder, "--format", "deepspeed", "--dp", "3", "--no-sync"});
    if (outcome.status != 0)
        fail("{}", outcome.errors);
    return folder;
}

} // namespace shardscope::testing
