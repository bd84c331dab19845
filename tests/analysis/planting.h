#pragma once

// Faults planted in copies of checkpoints that real frameworks wrote, and layouts in memory for what those are too
// small for.

#include "engine/checkpoint/layout.h"
#include "engine/service/analysis_operations.h"
#include "tests/support/testing.h"

#include <deque>

namespace shardscope::testing {

template <class Request>
typename Request::Reply ask(const Request& request) {
    Task task;
    CheckpointCache checkpoints;
    Context context{task, checkpoints};
    return handle(request, context);
}

inline CheckpointRef refOf(const fs::path& path) {
    return {path.string()};
}

/// The names in tests/data/checkpoints, as rows with the column "name".
void addEveryCase();

/// Replaces elements in the files, where they lie; the CRCs are left as they were. An empty tensor name means all
/// tensors.
void plant(const fs::path& checkpoint, std::string_view tensor, std::string_view role, Range elements,
           const std::function<float(float)>& change, std::size_t replica = 0);
inline constexpr Range everyElement{0, std::numeric_limits<Index>::max()};

/// Replaces text in a torch.save file's pickle, whose CRC stays right.
void editPickle(const fs::path& file, std::string_view from, std::string_view to);
/// A DeepSpeed save folder's only tag, as another step.
void restep(const fs::path& tagFolder, int step);
void flipBit(const fs::path& file, Index byte, int bit);

/// A safetensors file of one tensor, and its folder. Returns `file`.
fs::path writeTensor(const fs::path& file, const std::string& name, const Shape& shape,
                     const std::vector<float>& values);

/// A tensor of the case's expected.safetensors, which the live optimizer gave.
std::vector<float> expectedValues(std::string_view name, std::string_view tensor);

/// The first with the code, or nullptr.
const Finding* findingOf(const std::vector<Finding>& findings, std::string_view code);
/// For failure messages.
std::string textOf(const std::vector<Finding>& findings);

/// Each role is cut evenly between the ranks, as ZeRO-3 does.
class MemoryCheckpoint {
public:
    explicit MemoryCheckpoint(int ranks) { layout.topology.dp = ranks; }
    void add(const std::string& name, const Shape& shape, std::string_view role, std::vector<float> values);

    Layout layout;

private:
    std::deque<std::vector<float>> m_values;
};

} // namespace shardscope::testing
