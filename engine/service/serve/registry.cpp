#include "engine/service/checkpoint_operations.h"
#include "engine/service/serve/server.h"

namespace shardscope {

Operations servedOperations() {
    Operations operations;
    addOperation<InspectRequest>(operations);
    addOperation<RuleTemplateRequest>(operations);
    return operations;
}

} // namespace shardscope
