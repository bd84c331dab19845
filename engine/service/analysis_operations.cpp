#include "engine/service/analysis_operations.h"

#include "engine/analysis/diff/diff.h"
#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/doctor/layer_views.h"
#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/quantity.h"
#include "engine/analysis/values/statistics.h"
#include "engine/analysis/values/tensor_explorer.h"
#include "engine/analysis/verify/verify.h"
#include "engine/models/model_check.h"
#include "engine/runs/health/health.h"
#include "engine/service/shown_layouts.h"

namespace shardscope {
namespace {

/// A request that names its tensors can also name the scales of a quantized weight.
std::shared_ptr<const Layout> openValues(const CheckpointRef& checkpoint, Context& context, bool namesTensors = true) {
    return shownLayoutOf(context.open(checkpoint), namesTensors ? KeptScales::All : KeptScales::OfActivations);
}

OpenFunction openerOf(Context& context) {
    return [&context](const CheckpointRef& checkpoint) { return openValues(checkpoint, context, false); };
}

std::shared_ptr<const Layout> openIfGiven(const std::optional<CheckpointRef>& checkpoint, Context& context) {
    return checkpoint ? openValues(*checkpoint, context) : nullptr;
}

template <class Reply>
Reply withOrigin(Reply reply, const Layout& layout) {
    reply.path = layout.location().string();
    reply.findings = warningsOf(layout);
    return reply;
}

/// An explorer, and the layouts that it points into.
struct OpenExplorer {
    OpenExplorer(const QuantityRef& values, Context& context)
        : layout(openValues(values.checkpoint, context)), baseline(openIfGiven(values.baseline, context)),
          explorer(*layout, baseline.get(), values) {}

    std::shared_ptr<const Layout> layout;
    std::shared_ptr<const Layout> baseline;
    TensorExplorer explorer;
};

} // namespace

VerifyReply handle(const VerifyRequest& request, Context& context) {
    std::shared_ptr<const Layout> layout;
    try {
        layout = context.open(request.checkpoint);
    } catch (const Error& error) {
        if (error.kind() != Error::Kind::Finding)
            throw;
        layout = std::make_shared<const Layout>(
            Layout{.folder = request.checkpoint.path, .findings = {unreadableCheckpoint(error.what())}});
    }
    VerifyReply reply = verifyCheckpoint(*layout, request.deep, context.task);
    reply.resume = judgeResumption(layout, reply.whole, request);
    // A run resumes from the shards, but whoever asks about this folder may be about to load the model in it.
    for (Finding& finding : reply.findings)
        if (finding.code == finding::damagedModelCopy)
            finding.severity = Severity::Error;
    const ModelCheck model = checkAgainstModel(*shownLayoutOf(layout), !request.checkpoint.model.empty());
    reply.findings.insert(reply.findings.end(), model.findings.begin(), model.findings.end());
    if (!model.unexamined.empty())
        reply.unexamined.push_back(model.unexamined);
    rankFindings(reply.findings);
    reply.whole = !hasError(reply.findings);
    return reply;
}

LatestReply handle(const LatestRequest& request, Context& context) {
    return findLatest(request, context.task);
}

DiffReply handle(const DiffRequest& request, Context& context) {
    const std::shared_ptr<const Layout> a = context.open(request.a);
    return compareCheckpoints(*a, *context.open(request.b), request, context.task);
}

StatisticsReply handle(const StatisticsRequest& request, Context& context) {
    const std::shared_ptr<const Layout> layout = openValues(request.checkpoint, context, !request.tensors.empty());
    return withOrigin(computeStatistics(*layout, openIfGiven(request.baseline, context).get(), request, context.task),
                      *layout);
}

ValuesReply handle(const ValuesRequest& request, Context& context) {
    const std::shared_ptr<const Layout> layout = openValues(request.checkpoint, context);
    return withOrigin(readValues(*layout, request), *layout);
}

DoctorReply handle(const DoctorRequest& request, Context& context) {
    return consultDoctor(request, openerOf(context), context.task);
}

HealthReply handle(const HealthRequest& request, Context& context) {
    return reportOnHealth(request, openerOf(context), context.task);
}

WorstElementReply handle(const WorstElementRequest& request, Context& context) {
    return findWorstElement(request, openerOf(context), context.task);
}

DistributionsReply handle(const DistributionsRequest& request, Context& context) {
    return measureDistributions(request, openerOf(context), context.task);
}

RepairReply handle(const RepairRequest& request, Context& context) {
    return planRepair(request, [&](const CheckpointRef& checkpoint) { return context.open(checkpoint); }, context.task);
}

TileReply handle(const TileRequest& request, Context& context) {
    OpenExplorer opened(request.values, context);
    return drawTile(opened.explorer, request, context.task);
}

PickReply handle(const PickRequest& request, Context& context) {
    OpenExplorer opened(request.values, context);
    return pickElement(opened.explorer, request);
}

SearchReply handle(const SearchRequest& request, Context& context) {
    OpenExplorer opened(request.values, context);
    return searchElement(opened.explorer, request, context.task);
}

} // namespace shardscope
