#include "engine/analysis/verify/verify.h"

#include "engine/analysis/values/damage.h"
#include "engine/conversion/planning.h"
#include "engine/formats/deepspeed/foreign_files.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/formats/several_models.h"
#include "engine/formats/trainers/full_state.h"
#include "engine/messages/jobs.h"
#include "engine/support/text.h"
#include "engine/support/topology_text.h"

namespace shardscope {
namespace {

/// `values` is the layout with its quantized weights dequantized.
void examineEveryByte(const Layout& layout, const Layout& values, VerifyReply& reply, Task& task) {
    NonFiniteScreen screen(values);
    const ChecksumReport checksums = checkChecksums(layout, screen, task);
    reply.bytesRead = checksums.bytesRead;
    reply.checksumsChecked = checksums.checked;
    reply.findings.insert(reply.findings.end(), checksums.findings.begin(), checksums.findings.end());
    if (checksums.bytesWithoutChecksum > 0)
        reply.unexamined.push_back(fmt::format("whether {} in {} are what was saved: they were read, but have no CRC",
                                               formatBytes(checksums.bytesWithoutChecksum),
                                               counted(checksums.filesWithoutChecksum, "file")));
    if (std::ranges::find(checksums.findings, "unreadable_data", &Finding::code) != checksums.findings.end()) {
        reply.unexamined.emplace_back("whether replicas agree and values are finite, because some data cannot be read");
        return;
    }
    std::ranges::move(screen.findings(task), std::back_inserter(reply.findings));
    const deepspeed::ForeignFiles foreign = deepspeed::findForeignFiles(layout, task);
    reply.findings.insert(reply.findings.end(), foreign.findings.begin(), foreign.findings.end());
    if (!foreign.unexamined.empty())
        reply.unexamined.push_back(foreign.unexamined);
    const ReplicaReport replicas = checkReplicas(layout, contentsOf(layout), task);
    reply.replicasCompared = replicas.compared;
    reply.findings.insert(reply.findings.end(), replicas.findings.begin(), replicas.findings.end());
    if (replicas.unreadable > 0)
        reply.unexamined.push_back(
            fmt::format("the replicas of {}, of which a copy is unreadable", counted(replicas.unreadable, "tensor")));
}

void examineASample(const Layout& layout, VerifyReply& reply) {
    if (std::optional<Finding> finding = sampleForNonFinite(layout))
        reply.findings.push_back(std::move(*finding));
    reply.unexamined.emplace_back(
        "the tensors' bytes: their CRCs, whether replicas agree, and NaN and Inf beyond a sample (--deep reads them)");
}

/// The first model's findings already have the errors in the other's headers.
void addOtherModel(const Layout& model, VerifyReply other, VerifyReply& reply) {
    reply.fileCount += other.fileCount;
    reply.tensorCount += other.tensorCount;
    reply.bytesRead += other.bytesRead;
    reply.checksumsChecked += other.checksumsChecked;
    reply.replicasCompared += other.replicasCompared;
    for (Finding& finding : other.findings) {
        finding.message = aboutModel(model, finding.message);
        if (std::ranges::count(reply.findings, finding.message, &Finding::message) == 0)
            reply.findings.push_back(std::move(finding));
    }
    for (const std::string& question : other.unexamined)
        if (std::ranges::count(reply.unexamined, question) == 0)
            reply.unexamined.push_back(aboutModel(model, question));
}

/// Says why the format's own loader takes these files at another data-parallel size, or nothing if it does not.
std::string_view whyAnySizeLoads(const Layout& layout) {
    if (layout.format == "dcp" || layout.format == "megatron")
        return "PyTorch cuts the tensors anew as it loads them";
    if (layout.format == "megatron-torch")
        return "its files hold the state of all data-parallel ranks";
    if (isFullState(layout.format))
        return "its files hold full tensors";
    if (layout.format == "universal")
        return "DeepSpeed cuts the tensors anew if the run sets checkpoint.load_universal";
    const auto isShard = [](const File& file) { return file.name.find("zero_pp_rank_") != std::string::npos; };
    if (layout.format == "deepspeed" && layout.topology.ep == 1 && std::ranges::none_of(layout.files, isShard))
        return "without ZeRO, every data-parallel rank loads the same files";
    return {};
}

/// Gives the `reshape` that would make the checkpoint fit the run that `verify` was asked about.
ReshapeRequest reshapeFor(const VerifyRequest& request) {
    ReshapeRequest reshape{
        .source = request.checkpoint, .destination = "DST", .format = request.format, .zeroStage = request.zeroStage};
    std::vector<std::optional<int>> degrees;
    forEachDegree(request, [&](const ParallelAxis&, std::optional<int> degree) { degrees.push_back(degree); });
    forEachDegree(reshape,
                  [&, next = 0](const ParallelAxis&, std::optional<int>& degree) mutable { degree = degrees[next++]; });
    return reshape;
}

/// Gives nothing if the request describes no run.
std::optional<Topology> topologyOfRun(Topology topology, const VerifyRequest& request) {
    bool isGiven = !request.format.empty() || request.zeroStage;
    forEachDegree(request, [&](const ParallelAxis& axis, std::optional<int> degree) {
        if (degree && *degree < 1)
            refuse("a degree of parallelism is at least 1");
        isGiven = isGiven || degree;
        topology.*axis.degree = degree.value_or(topology.*axis.degree);
    });
    if (request.zeroStage && (*request.zeroStage < 0 || *request.zeroStage > 3))
        refuse("the ZeRO stage is 0, 1, 2 or 3, not {}", *request.zeroStage);
    topology.zeroStage = request.zeroStage ? request.zeroStage : topology.zeroStage;
    return isGiven ? std::optional(topology) : std::nullopt;
}

} // namespace

bool holdsOptimizer(const Layout& layout) {
    return !layout.state.groups.empty() || std::ranges::any_of(contentsOf(layout), [](const TensorContent& entry) {
        return role::isMoment(entry.second->role);
    });
}

VerifyReply verifyCheckpoint(const Layout& layout, bool deep, Task& task) {
    const std::optional<Layout> computed = dequantized(layout, KeptScales::OfActivations);
    const Layout& values = computed ? *computed : layout;
    VerifyReply reply{.path = layout.location().string(),
                      .format = layout.format,
                      .step = layout.state.step,
                      .topology = layout.topology,
                      .deep = deep,
                      .fileCount = std::ssize(layout.files),
                      .tensorCount = std::ssize(values.tensors),
                      .findings = values.findings};
    for (Finding& finding : reply.findings)
        if (finding.code == finding::damagedQuantization)
            finding.severity = Severity::Error;
    if (deep)
        examineEveryByte(layout, values, reply, task);
    else
        examineASample(values, reply);
    reply.unexamined.emplace_back("whether training is healthy (`shardscope doctor` judges that)");
    std::vector<std::string> others;
    for (const Companion& companion : layout.companions)
        others.push_back(companion.name);
    if (!others.empty())
        reply.unexamined.push_back(fmt::format("{}: {}", counted(std::ssize(others), "other file"), joinFirst(others)));
    for (const auto& other : layout.otherModels)
        addOtherModel(*other, verifyCheckpoint(*other, deep, task), reply);
    rankFindings(reply.findings);
    reply.whole = !hasError(reply.findings);
    return reply;
}

std::optional<ResumeVerdict> judgeResumption(const std::shared_ptr<const Layout>& layout, bool whole,
                                             const VerifyRequest& request) {
    const Topology& saved = layout->topology;
    const std::optional<Topology> asked = topologyOfRun(saved, request);
    if (!asked)
        return std::nullopt;
    const Topology& run = *asked;
    if (!whole)
        return ResumeVerdict{Resumption::Impossible,
                             layout->whole() ? "its values are damaged or not finite" : "the checkpoint is not whole"};
    if (!holdsOptimizer(*layout))
        return ResumeVerdict{Resumption::Impossible,
                             "it holds no optimizer state: a run can start from its weights, but not resume"};
    if (request.format.empty() || lowerCase(request.format) == layout->format) {
        if (run == saved)
            return ResumeVerdict{Resumption::AsIs, "it was saved with " + describeTopology(saved)};
        Topology resized = layout->format == "dcp" ? run : saved;
        resized.dp = run.dp;
        if (const std::string_view reason = whyAnySizeLoads(*layout); run == resized && !reason.empty())
            return ResumeVerdict{Resumption::AsIs, std::string(reason)};
    }
    try {
        ReshapeRequest reshape = reshapeFor(request);
        const std::shared_ptr<const Plan> plan = planConversion({.reshape = reshape}, layout);
        const Target& target = plan->target();
        for (const Finding& obstacle : target.obstacles)
            refuse("{}. {}", obstacle.message, obstacle.advice);
        reshape.write.allowLoss = !target.dropped.empty();
        ResumeVerdict verdict{Resumption::AfterReshape,
                              fmt::format("it was saved as {} with {}, and the run loads {} with {}", layout->format,
                                          describeTopology(saved), target.layout.format,
                                          describeTopology(target.layout.topology)),
                              commandLineOf({.reshape = reshape})};
        for (const std::string& setting : target.settings)
            verdict.notes.push_back("the run needs " + setting);
        for (const std::string& dropped : target.dropped)
            verdict.notes.push_back("dropped: " + dropped);
        for (const std::string& warning : target.warnings)
            verdict.notes.push_back("warning: " + warning);
        return verdict;
    } catch (const Error& error) {
        return ResumeVerdict{Resumption::Impossible, error.what()};
    }
}

} // namespace shardscope
