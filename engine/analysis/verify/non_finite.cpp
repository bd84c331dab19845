#include "engine/analysis/verify/non_finite.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/sweep.h"
#include "engine/layout/tensor_reader.h"
#include "engine/support/text.h"
#include "kernels/exponents.h"

#include <cmath>
#include <limits>
#include <map>
#include <unordered_set>

namespace shardscope {
namespace {

constexpr std::string_view resumeEarlier =
    "Repair it, or resume from an earlier checkpoint: the next step would spread these to every weight.";

/// Matches attention masks and the running extremes of quantization observers, but not a module named after masks.
bool isNamedLikeAMask(const std::string& name) {
    const std::string lower = "." + lowerCase(name);
    const std::string_view leaf = std::string_view(lower).substr(lower.rfind('.') + 1);
    const auto has = [&](std::string_view word) { return leaf.find(word) != leaf.npos; };
    return (has("mask") && !has("token") && !has("emb")) || has("alibi") || has("causal") || has("min_val") ||
           has("max_val") || leaf == "attn_bias" || leaf == "attention_bias" || lower.ends_with(".attn.bias") ||
           lower.ends_with(".attention.bias");
}

bool isIntended(const Tensor& tensor, const kernels::Tally& tally) {
    const bool isTrained = tensor.kind == TensorKind::Trainable || tensor.kind == TensorKind::Nameless ||
                           std::ranges::any_of(tensor.contents, role::isMoment, &Content::role);
    if (tally.nans > 0 || isTrained)
        return false;
    if (tensor.kind == TensorKind::Buffer)
        return !tensor.name.ends_with("running_mean") && !tensor.name.ends_with("running_var");
    const bool isAdditiveMask = tensor.shape.size() > 1 && tally.zeros > 0 && tally.zeros == tally.finite();
    return isAdditiveMask || isNamedLikeAMask(tensor.name);
}

/// The other types' NaN is no run of set bits below the sign.
const std::map<DType, std::uint64_t> exponentBits{
    {DType::F64, 0x7FF0'0000'0000'0000},    {DType::F32, 0x7F80'0000'7F80'0000},
    {DType::BF16, 0x7F80'7F80'7F80'7F80},   {DType::F16, 0x7C00'7C00'7C00'7C00},
    {DType::F8E5M2, 0x7C7C'7C7C'7C7C'7C7C}, {DType::F8E4M3, 0x7F7F'7F7F'7F7F'7F7F}};

/// Each thread needs its own TallyReader.
class TallyReader {
public:
    explicit TallyReader(SourceFiles& files) : m_reader(files) {}

    kernels::Tally read(const Values& values, Range range) {
        m_floats.resize(range.size());
        if (values.content.dtype != DType::F64) {
            m_reader.read(values, range, m_floats.data());
            return kernels::tally(m_floats);
        }
        // A finite double may be too large for a float.
        m_doubles.resize(range.size());
        m_reader.read(values, range, DType::F64, reinterpret_cast<std::byte*>(m_doubles.data()));
        constexpr double largest = std::numeric_limits<float>::max();
        std::ranges::transform(m_doubles, m_floats.begin(), [=](double value) {
            return static_cast<float>(std::isfinite(value) ? std::clamp(value, -largest, largest) : value);
        });
        return kernels::tally(m_floats);
    }

private:
    TensorReader m_reader;
    std::vector<float> m_floats;
    std::vector<double> m_doubles;
};

/// The first `count` values of one content.
struct Sample {
    Values values;
    Index count = 0;
};

std::vector<Sample> smallSampleOf(const Layout& layout) {
    constexpr Index mostTensors = 16;
    constexpr Index valuesOfEach = 4;
    std::vector<Sample> samples;
    const Index stride = std::max<Index>(1, ceilDiv(std::ssize(layout.tensors), mostTensors));
    for (Index at = stride / 2; at < std::ssize(layout.tensors); at += stride)
        if (const Content* weights = layout.tensors[at].bestWeights())
            samples.push_back({{layout.tensors[at], *weights, 0}, valuesOfEach});
    return samples;
}

std::vector<Sample> largeSampleOf(const Layout& layout) {
    constexpr double budget = 1 << 24;
    constexpr Index least = 256;
    std::vector<Sample> samples;
    double total = 0;
    for (const auto& [tensor, content] : contentsOf(layout)) {
        if (role::isCompressionState(content->role))
            continue;
        samples.push_back({{*tensor, *content, 0}, elementsOf(tensor->shape)});
        total += static_cast<double>(samples.back().count);
    }
    const double share = budget / std::max(total, budget);
    for (Sample& sample : samples)
        sample.count = std::max(least, static_cast<Index>(static_cast<double>(sample.count) * share));
    return samples;
}

} // namespace

Finding nonFiniteFinding(const Layout& layout, const Tensor& tensor, const Content& content, std::size_t replica,
                         const kernels::Tally& tally) {
    const bool intended = isIntended(tensor, tally);
    Finding finding{.severity = intended ? Severity::Note : Severity::Error,
                    .code = std::string(nonFiniteCode),
                    .message = fmt::format("{} ({}) has {} NaN and {} Inf among {}, the first at {}", tensor.name,
                                           content.role, formatCount(tally.nans), formatCount(tally.infinities),
                                           counted(tally.count, "value"),
                                           formatShape(unflatten(tally.firstNonFinite, tensor.shape))),
                    .advice = std::string(intended ? "Nothing, if it is a mask or a running extreme." : resumeEarlier)};
    locate(finding, layout, tensor, content, {tally.firstNonFinite, tally.lastNonFinite + 1}, tally.firstNonFinite,
           replica);
    return finding;
}

NonFiniteScreen::NonFiniteScreen(const Layout& layout) : m_layout(layout) {
    for (const File& file : layout.files)
        m_records.emplace_back(file.records.size());
    std::unordered_set<const Shards*> seen;
    for (const auto& [tensor, content] : contentsOf(layout)) {
        if (!isFloating(content->dtype))
            continue;
        const std::uint64_t exponents = exponentBits.contains(content->dtype) ? exponentBits.at(content->dtype) : 0;
        const auto watch = [&](const Address& address) {
            if (address.record < 0)
                return;
            Watch& record = m_records[address.file][address.record];
            if (exponents == 0 || (record.exponents != 0 && record.exponents != exponents))
                record.suspect = true;
            record.exponents = exponents;
        };
        for (const Replica& replica : content->replicas) {
            for (const Part& part : replica) {
                if (const Shards* shards = part.placement.shards(); !shards)
                    part.placement.forEachPiece([&](const Piece& piece) { watch(piece.address); });
                else if (seen.insert(shards).second)
                    std::ranges::for_each(*shards, watch);
            }
        }
    }
}

void NonFiniteScreen::look(FileId file, std::int32_t record, std::span<const std::byte> bytes) {
    Watch& watch = m_records[file][record];
    if (watch.exponents != 0 && !watch.suspect && kernels::anyFullExponent(bytes, watch.exponents))
        watch.suspect = true;
}

bool NonFiniteScreen::isSuspect(const Replica& replica) const {
    bool suspect = false;
    for (const Part& part : replica)
        part.placement.forEachPiece([&](const Piece& piece) {
            const Address& address = piece.address;
            suspect = suspect || (address.record >= 0 && m_records[address.file][address.record].suspect);
        });
    return suspect;
}

std::vector<Finding> NonFiniteScreen::findings(Task& task) const {
    const bool hasSuspects = std::ranges::any_of(m_records, [](const std::vector<Watch>& records) {
        return std::ranges::any_of(records, [](const Watch& record) { return record.suspect.load(); });
    });
    struct Subject {
        Values values;
        kernels::Tally tally = {};
    };
    std::vector<Subject> subjects;
    std::vector<SweepRange> stretches;
    Index bytes = 0;
    for (const auto& [tensor, content] : contentsOf(m_layout)) {
        // A copy that differs from the first is a finding of its own.
        const std::size_t replicas = content->combine == Combine::Equal ? 1 : content->replicas.size();
        // No screen of the stored bytes shows whether a code times its scale is finite.
        const bool isComputed = content->replicas.empty() && content->expression;
        for (std::size_t replica = 0; replica < (isComputed ? 1 : std::min(replicas, content->replicas.size()));
             ++replica) {
            if (!isFloating(content->dtype) || !(isComputed || (hasSuspects && isSuspect(content->replicas[replica]))))
                continue;
            stretches.push_back({subjects.size(), {0, elementsOf(tensor->shape)}});
            subjects.push_back({{*tensor, *content, replica}});
            bytes = checkedAdd(bytes, bytesOf(content->dtype, elementsOf(tensor->shape)));
        }
    }
    if (subjects.empty())
        return {};
    task.begin("Counting NaN and Inf", bytes);
    SourceFiles files(m_layout);
    auto readers = perWorker<TallyReader>(files);
    const bool whole = m_layout.whole();
    const auto rehearse = [&](const SweepRange& chunk, Scout& scout) {
        scout.read(subjects[chunk.item].values, chunk.range);
    };
    sweep(stretches, {{files, rehearse}}, [&](const SweepRange& chunk, int worker) -> Fold {
        Subject& subject = subjects[chunk.item];
        kernels::Tally tally;
        damageIn(whole, [&] { tally = readers[worker].read(subject.values, chunk.range); });
        task.advance(bytesOf(subject.values.content.dtype, chunk.range.size()));
        return [&subject, tally, offset = chunk.range.begin] { subject.tally.append(tally, offset); };
    });
    std::vector<Finding> found;
    for (const auto& [values, tally] : subjects)
        if (tally.nonFinite() > 0)
            found.push_back(nonFiniteFinding(m_layout, values.tensor, values.content, *values.replica, tally));
    return condensed(std::move(found));
}

std::optional<Finding> sampleForNonFinite(const Layout& layout, SampleSize size) {
    SourceFiles files(layout);
    TallyReader reader(files);
    for (const Sample& sample : size == SampleSize::Small ? smallSampleOf(layout) : largeSampleOf(layout)) {
        const Tensor& tensor = sample.values.tensor;
        const Content& content = sample.values.content;
        const Range range{0, std::min(sample.count, elementsOf(tensor.shape))};
        if (!isFloating(content.dtype) || (content.replicas.empty() && !content.expression) || range.empty())
            continue;
        kernels::Tally tally;
        damageIn(false, [&] { tally = reader.read(sample.values, range); });
        // Only the full tensor shows whether an infinity belongs to a mask.
        if (tally.nans == 0 && (tally.infinities == 0 || tensor.kind != TensorKind::Trainable))
            continue;
        Finding finding{.code = std::string(nonFiniteCode),
                        .message = fmt::format("{} ({}) has {} at {}; only a sample of the values was read",
                                               tensor.name, content.role, tally.nans > 0 ? "NaN" : "Inf",
                                               formatShape(unflatten(tally.firstNonFinite, tensor.shape))),
                        .advice = std::string(resumeEarlier)};
        locate(finding, layout, tensor, content, {tally.firstNonFinite, tally.lastNonFinite + 1}, tally.firstNonFinite);
        return finding;
    }
    return std::nullopt;
}

} // namespace shardscope
