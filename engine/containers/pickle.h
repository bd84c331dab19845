#pragma once

#include "engine/containers/python_value.h"

#include <functional>

namespace shardscope::py {

inline constexpr Index maxPickleBytes = Index{8} << 30;
inline constexpr int maxPickleDepth = 200;

/// The bytes ended before the pickle did.
struct TruncatedPickle : Error {
    TruncatedPickle() : Error(Kind::Input, "the pickle is cut short") {}
};

struct PickleHooks {
    /// Turns a persistent id into its value. Without it, the id stands for itself.
    std::function<Value(const Value& id)> persistent;
    /// Sees every object once it has been called, and may recognise it.
    std::function<void(Node& object)> called;
};

/// Parses one pickle of protocol 1 to 5 as inert data, and drops it from the front of `bytes`. The result is a tree of
/// limited depth whose repeated references, all expanded, are at most a fixed multiple of the pickle's size.
Value parsePickle(std::string_view& bytes, const PickleHooks& hooks = {});

/// Makes the items of a dict that is too large to build, while it is written. Of these, only strings are shared.
struct StreamedDict {
    Value placeholder = makeDict();
    std::function<void(const std::function<void(const Value& key, const Value& value)>& add)> produce;
};

/// Writes protocol 2. `keyOf` is called once for each storage, to name it.
std::string writePickle(const Value& root,
                        const std::function<std::string(const std::shared_ptr<Storage>&)>& keyOf = {},
                        const std::vector<StreamedDict>& streamed = {});

} // namespace shardscope::py
