#include "app/cli/commands.h"
#include "app/cli/inspect_values.h"
#include "app/cli/request.h"
#include "engine/service/checkpoint_operations.h"
#include "engine/shapes/region.h"
#include "engine/support/text.h"
#include "engine/support/topology_text.h"

namespace shardscope::cli {
namespace {

constexpr Index tensorsShown = 60;

void printSummary(const InspectReply& reply) {
    Rows rows{{"Checkpoint", reply.path},
              {"Format", reply.flavour.empty() || reply.flavour == reply.format
                             ? reply.format
                             : fmt::format("{} ({})", reply.format, reply.flavour)}};
    if (!reply.producer.empty())
        rows.push_back({"Producer", reply.producer});
    if (reply.step)
        rows.push_back({"Step", formatCount(*reply.step)});
    rows.push_back({"Ranks", describeRanks(reply.topology)});
    rows.push_back({"Model", fmt::format("{} in {}", counted(reply.parameters, "parameter"),
                                         counted(reply.tensorCount, "tensor"))});
    if (reply.lossScale && *reply.lossScale != 1)
        rows.push_back({"Loss scale", fmt::format("{}", *reply.lossScale)});
    rows.push_back({"Headers", reply.whole ? "whole" : "NOT WHOLE"});
    printTable(rows, "ll");

    rows = {{fmt::format("Stored in {}", counted(reply.fileCount, "file")), formatBytes(reply.storedBytes)}};
    std::vector<RoleBytes> parts = reply.bytesByRole;
    parts.insert(parts.end(), {{"padding", reply.paddingBytes}, {"unused", reply.unusedBytes}});
    for (const RoleBytes& part : parts)
        if (part.bytes > 0)
            rows.push_back({"  " + part.role, formatBytes(part.bytes)});
    printLine();
    printTable(rows, "lr");
}

void printGroups(const std::vector<GroupInfo>& groups) {
    Rows rows{{"Group", "Tensors", "Elements", "Step", "Hyperparameters"}};
    for (const GroupInfo& group : groups) {
        std::vector<std::string> settings;
        for (const auto& [key, value] : group.hyperparameters.object())
            if (!value.isNull() && !(value == Json(false)))
                settings.push_back(fmt::format(
                    "{}={}", key, value.isNumber() ? fmt::format("{:.6g}", value.number()) : toText(value)));
        rows.push_back({std::to_string(rows.size() - 1), formatCount(group.tensors), formatCount(group.elements),
                        group.step ? formatCount(*group.step) : "", join(settings, " ")});
    }
    printLine();
    printTable(rows, "rrrrl");
}

void printTensors(const InspectReply& reply) {
    Rows rows{{"Tensor", "Shape", "Kind", "Weights from", "Also stored"}};
    for (const TensorInfo& tensor : reply.tensors) {
        std::string source;
        std::vector<std::string> others;
        for (const RoleInfo& role : tensor.roles)
            (role.role == tensor.source ? source : others.emplace_back()) =
                role.role == "weight" || role.role == "master" ? fmt::format("{} {}", role.dtype, role.role)
                                                               : role.role;
        rows.push_back({tensor.name, formatShape(tensor.shape), tensor.kind == "unknown" ? "" : tensor.kind, source,
                        join(others, ", ")});
        for (const std::string& alias : tensor.aliases)
            rows.push_back({alias, formatShape(tensor.shape), "tied", tensor.name, ""});
    }
    printLine();
    printTable(rows, "lllll");
    if (std::ssize(reply.tensors) < reply.tensorCount)
        printLine(
            fmt::format("and {} more; --all lists them", formatCount(reply.tensorCount - std::ssize(reply.tensors))));
}

} // namespace

Command inspectCommand() {
    struct State {
        InspectRequest request;
        ValueOptions values;
        bool all = false;
        bool json = false;
    };
    const auto state = std::make_shared<State>();
    return {"inspect", "Show a checkpoint's format, step, topology and tensors, or their statistics and values",
            withOpenOptions(state->values.after(
                                {{"PATH", &state->request.checkpoint.path, "A checkpoint's folder, or one file in it"},
                                 {"--all", &state->all, "List every tensor"},
                                 jsonOption(state->json)}),
                            state->request.checkpoint),
            [state] {
                if (state->values.given())
                    return state->values.print(state->request.checkpoint, state->json);
                if (!state->all && !state->json)
                    state->request.tensorLimit = tensorsShown;
                const InspectReply reply = perform(state->request);
                if (state->json) {
                    printJson(toJson(reply));
                } else {
                    printSummary(reply);
                    if (!reply.groups.empty())
                        printGroups(reply.groups);
                    if (!reply.tensors.empty())
                        printTensors(reply);
                    if (!reply.findings.empty())
                        printLine();
                    printFindings(reply.findings);
                }
                return reply.whole ? 0 : 1;
            }};
}

} // namespace shardscope::cli
