#include "engine/analysis/doctor/examination.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/quantity.h"
#include "engine/analysis/values/sweep.h"
#include "engine/containers/crc32.h"
#include "engine/layout/layout_index.h"
#include "engine/support/text.h"

#include <cmath>
#include <cstring>
#include <map>

namespace shardscope {
namespace {

/// 1-bit optimizers freeze the variance while the momentum moves on, so Adam's bound does not hold for them.
bool freezesVariance(const Layout& layout) {
    const py::Value& type = layout.state.other["ds_config"]["optimizer"]["type"];
    const std::string name = type.isString() ? lowerCase(type.string()) : "";
    return name.starts_with("onebit") || name.starts_with("zeroone") ||
           std::ranges::any_of(contentsOf(layout),
                               [](const TensorContent& entry) { return role::isCompressionState(entry.second->role); });
}

UpdateLimit updateLimitOf(const Layout& layout, const Tensor& tensor, bool frozenVariance) {
    constexpr float alarmWithoutBound = 1000;
    constexpr double margin = 4;
    const py::Value* settings = tensor.group ? &layout.state.groups.at(*tensor.group).hyperparameters : nullptr;
    const py::Value betas = settings ? (*settings)["betas"] : py::Value();
    // Among the optimizers with betas, max_grad_norm marks the 1-bit ones, also after a merge.
    if (frozenVariance || (settings && settings->find("max_grad_norm")) || !betas.isSequence() ||
        betas.elements().size() != 2)
        return {.alarm = alarmWithoutBound};
    const double first = py::scalarOf(betas.elements()[0]).value_or(NAN);
    const double second = py::scalarOf(betas.elements()[1]).value_or(NAN);
    // The bound follows from the Cauchy-Schwarz inequality, since both moments average the same gradients.
    const double bound = (1 - first) / std::sqrt((1 - second) * (1 - first * first / second));
    if (!std::isfinite(bound) || bound <= 0)
        return {.alarm = alarmWithoutBound};
    return {bound, static_cast<float>(margin * bound)};
}

Index rowLengthOf(const Shape& shape) {
    return shape.size() < 2 || shape.front() == 0 ? 0 : elementsOf(shape) / shape.front();
}

struct Subject {
    Evidence evidence;
    const Tensor* earlier = nullptr;
    /// This run of zeros ends the variance that was read so far.
    Range openZeros;

    /// Returns null unless this subject reads the content.
    const Content* reads(const Content* content) const {
        const bool wanted = content && isFloating(content->dtype) &&
                            (evidence.replica == 0 ||
                             (content->combine != Combine::Equal && evidence.replica < content->replicas.size()));
        return wanted ? content : nullptr;
    }
    const Content* reads(std::string_view role) const { return reads(evidence.tensor->find(role)); }

    Index bytesIn(Index elements) const {
        Index bytes = 0;
        for (const Content& content : evidence.tensor->contents)
            bytes = checkedAdd(bytes, reads(&content) ? bytesOf(content.dtype, elements) : 0);
        return bytes;
    }

    void addZeros(Range zeros) {
        if (zeros.begin == openZeros.end) {
            openZeros.end = zeros.end;
            return;
        }
        closeZeros();
        openZeros = zeros;
    }

    void closeZeros() {
        const Index length = rowLengthOf(evidence.tensor->shape);
        const Range rows = length == 0 ? Range() : Range{ceilDiv(openZeros.begin, length), openZeros.end / length};
        if (rows.empty())
            return;
        evidence.firstIdleRows = evidence.idleRows == 0 ? rows : evidence.firstIdleRows;
        evidence.idleRows += rows.size();
    }
};

struct ChunkEvidence {
    Evidence evidence;
    /// These runs of zero variance fill a row, or may do so with those of the neighbouring chunks.
    std::vector<Range> zeros;
    /// A rank that holds some of the variance maps to true if any of it is not zero.
    std::map<int, bool> ranks;
};

/// Each thread needs its own Examiner.
class Examiner {
public:
    Examiner(SourceFiles& files, SourceFiles& earlierFiles)
        : m_layout(files.layout()), m_reader(files), m_earlierReader(earlierFiles) {}

    void examine(const Subject& subject, Range range, ChunkEvidence& found) {
        const Tensor& tensor = *subject.evidence.tensor;
        m_range = range;
        m_reader.moveTo(range, subject.evidence.replica);
        m_earlierReader.moveTo(range, 0);
        for (const Content& content : tensor.contents)
            found.evidence.tallies.push_back(subject.reads(&content) ? kernels::tally(m_reader.read(tensor, content))
                                                                     : kernels::Tally());
        if (const Content* variance = subject.reads(role::expAvgSq)) {
            examineVariance(m_reader.read(tensor, *variance), *found.evidence.tallyOf(variance), found);
            if (subject.evidence.replica == 0)
                markRanks(tensor, *variance, found);
            if (const Content* momentum = subject.reads(role::expAvg))
                examineUpdate(m_reader.read(tensor, *momentum), m_reader.read(tensor, *variance),
                              subject.evidence.limit.alarm, found.evidence);
        }
        if (const Content *master = subject.reads(role::master), *weight = subject.reads(role::weight);
            master && weight)
            examineRounding(m_reader.read(tensor, *master), m_reader.read(tensor, *weight), weight->dtype,
                            found.evidence);
        if (const Content* weights = subject.reads(tensor.bestWeights()); weights && !expertOf(tensor.name).empty())
            found.evidence.crc = crc32Of(std::as_bytes(m_reader.read(tensor, *weights)));
        if (subject.earlier) {
            found.evidence.weightMovement = movementOf(subject, tensor.bestWeights(), subject.earlier->bestWeights());
            found.evidence.expAvgMovement =
                movementOf(subject, tensor.find(role::expAvg), subject.earlier->find(role::expAvg));
            found.evidence.expAvgSqMovement =
                movementOf(subject, tensor.find(role::expAvgSq), subject.earlier->find(role::expAvgSq));
        }
    }

private:
    void examineVariance(std::span<const float> variance, const kernels::Tally& tally, ChunkEvidence& found) const {
        for (Index i = 0; tally.min < 0 && i < m_range.size(); ++i)
            if (variance[i] < 0)
                found.evidence.negativeVariance.add(m_range.begin + i, -variance[i], variance[i], 0);
        const Index rowLength = rowLengthOf(found.evidence.tensor->shape);
        for (auto end = variance.begin(); tally.zeros > 0 && rowLength > 0 && end != variance.end();) {
            const auto begin = std::find(end, variance.end(), 0.0F);
            end = std::find_if(begin, variance.end(), [](float value) { return value != 0; });
            if (begin != end && (end - begin >= rowLength || begin == variance.begin() || end == variance.end()))
                found.zeros.push_back(
                    {m_range.begin + (begin - variance.begin()), m_range.begin + (end - variance.begin())});
        }
    }

    void markRanks(const Tensor& tensor, const Content& content, ChunkEvidence& found) {
        const std::span<const float> variance = m_reader.read(tensor, content);
        for (const auto& [rank, run] : ownersOf(m_layout, tensor, content, m_range)) {
            bool& trained = found.ranks[rank];
            trained = trained || std::ranges::any_of(variance.subspan(run.begin - m_range.begin, run.size()),
                                                     [](float value) { return value != 0; });
        }
    }

    void examineUpdate(std::span<const float> m, std::span<const float> v, float alarm, Evidence& evidence) {
        m_floats.resize(m.size());
        kernels::adamUpdate(m, v.data(), epsOf(m_layout, *evidence.tensor), m_floats.data());
        evidence.update = kernels::tally(m_floats);
        if (evidence.update.infinities == 0 && std::max(-evidence.update.min, evidence.update.max) <= alarm)
            return;
        for (Index i = 0; i < m_range.size(); ++i)
            if (std::abs(m_floats[i]) > alarm && std::isfinite(m[i]))
                evidence.explodingUpdate.add(m_range.begin + i, std::abs(m_floats[i]), m[i], v[i]);
    }

    void examineRounding(std::span<const float> masters, std::span<const float> weights, DType dtype,
                         Evidence& evidence) {
        if (!canConvert(DType::F32, dtype))
            return;
        m_rounded.resize(bytesOf(dtype, m_range.size()));
        m_floats.resize(masters.size());
        convertElements(DType::F32, std::as_bytes(masters).data(), dtype, m_rounded.data(), m_range.size());
        convertElements(dtype, m_rounded.data(), DType::F32, std::as_writable_bytes(std::span(m_floats)).data(),
                        m_range.size());
        if (std::memcmp(m_floats.data(), weights.data(), weights.size_bytes()) == 0)
            return;
        const float relativeStep = dtype == DType::BF16 ? 0x1p-7F : dtype == DType::F16 ? 0x1p-10F : 0;
        const float smallestStep = dtype == DType::F16 ? 0x1p-24F : 0;
        for (Index i = 0; i < m_range.size(); ++i) {
            if (m_floats[i] == weights[i] || !std::isfinite(masters[i]) || !std::isfinite(weights[i]))
                continue;
            const float gap = std::abs(masters[i] - weights[i]);
            evidence.staleWeights.add(m_range.begin + i, gap, masters[i], weights[i]);
            evidence.farFromMaster += gap > std::max(relativeStep * std::abs(masters[i]), smallestStep) ? 1 : 0;
        }
    }

    std::optional<kernels::Movement> movementOf(const Subject& subject, const Content* now, const Content* before) {
        if (!subject.reads(now) || !before || !isFloating(before->dtype))
            return std::nullopt;
        return kernels::movement(m_earlierReader.read(*subject.earlier, *before),
                                 m_reader.read(*subject.evidence.tensor, *now).data());
    }

    const Layout& m_layout;
    ChunkReader m_reader;
    ChunkReader m_earlierReader;
    Range m_range;
    std::vector<float> m_floats;
    std::vector<std::byte> m_rounded;
};

void appendMovement(std::optional<kernels::Movement>& total, const std::optional<kernels::Movement>& later) {
    if (later)
        total = total.value_or(kernels::Movement()) + *later;
}

void append(Subject& subject, const ChunkEvidence& chunk, Range range) {
    Evidence& total = subject.evidence;
    const Evidence& later = chunk.evidence;
    if (!later.readError.empty()) {
        total.readError = later.readError;
        return;
    }
    for (std::size_t i = 0; i < later.tallies.size(); ++i)
        total.tallies[i].append(later.tallies[i], range.begin);
    total.update.append(later.update, range.begin);
    if (later.crc != 0)
        total.crc = combineCrc32(total.crc, later.crc, bytesOf(DType::F32, range.size()));
    total.negativeVariance.append(later.negativeVariance);
    total.explodingUpdate.append(later.explodingUpdate);
    total.staleWeights.append(later.staleWeights);
    total.farFromMaster += later.farFromMaster;
    appendMovement(total.weightMovement, later.weightMovement);
    appendMovement(total.expAvgMovement, later.expAvgMovement);
    appendMovement(total.expAvgSqMovement, later.expAvgSqMovement);
    for (const Range zeros : chunk.zeros)
        subject.addZeros(zeros);
}

std::vector<Subject> subjectsOf(const Layout& layout, const Layout* earlier) {
    const std::optional<TensorsByName> earlierTensors = earlier ? std::optional(TensorsByName(*earlier)) : std::nullopt;
    const bool frozenVariance = freezesVariance(layout);
    std::vector<Subject> subjects;
    for (const Tensor& tensor : layout.tensors) {
        std::size_t replicas = 1;
        for (const Content& content : tensor.contents)
            replicas = std::max(replicas, content.combine == Combine::Equal ? 1 : content.replicas.size());
        const Tensor* before = earlierTensors ? earlierTensors->find(tensor.name) : nullptr;
        for (std::size_t replica = 0; replica < replicas; ++replica) {
            Subject& subject =
                subjects.emplace_back(Subject{{&tensor, replica, updateLimitOf(layout, tensor, frozenVariance)}});
            subject.evidence.tallies.resize(tensor.contents.size());
            subject.earlier = replica == 0 && before && before->shape == tensor.shape ? before : nullptr;
        }
    }
    return subjects;
}

} // namespace

void Symptom::add(Index element, double severity, float firstValue, float secondValue) {
    append({1, {element, element + 1}, severity, element, firstValue, secondValue});
}

void Symptom::append(const Symptom& later) {
    if (later.count == 0)
        return;
    const Range both{count == 0 ? later.range.begin : range.begin, later.range.end};
    const Index total = count + later.count;
    if (later.size > size)
        *this = later;
    count = total;
    range = both;
}

const kernels::Tally* Evidence::tallyOf(const Content* content) const {
    const kernels::Tally* tally = content ? &tallies[content - tensor->contents.data()] : nullptr;
    return tally && tally->count > 0 ? tally : nullptr;
}

std::string_view expertOf(std::string_view tensorName) {
    constexpr std::string_view marker = "experts.";
    const std::size_t at = tensorName.rfind(marker);
    const std::size_t end = at == tensorName.npos ? at : tensorName.find('.', at + marker.size());
    if (end == tensorName.npos || !parseIndex(tensorName.substr(at + marker.size(), end - at - marker.size())))
        return {};
    return tensorName.substr(0, end);
}

Examination examine(const Layout& layout, const Layout* earlier, Task& task) {
    std::vector<Subject> subjects = subjectsOf(layout, earlier);
    std::vector<SweepRange> stretches;
    Index bytes = 0;
    for (const Subject& subject : subjects) {
        stretches.push_back({stretches.size(), {0, elementsOf(subject.evidence.tensor->shape)}});
        bytes = checkedAdd(bytes, subject.bytesIn(stretches.back().range.size()));
    }
    task.begin("Examining " + (layout.tag.empty() ? layout.folder.name() : layout.tag), bytes);
    SourceFiles files(layout);
    SourceFiles earlierFiles(earlier ? *earlier : layout);
    const bool whole = layout.whole() && earlierFiles.layout().whole();
    auto examiners = perWorker<Examiner>(files, earlierFiles);
    std::map<int, bool> trainedRanks;
    // The chunks are smaller than elsewhere, because six buffers must fit the cache together.
    const auto examineChunk = [&](const SweepRange& chunk, int worker) -> Fold {
        Subject& subject = subjects[chunk.item];
        ChunkEvidence found{{subject.evidence.tensor}};
        found.evidence.readError = damageIn(whole, [&] { examiners[worker].examine(subject, chunk.range, found); });
        task.advance(subject.bytesIn(chunk.range.size()));
        return [&subject, &trainedRanks, found = std::move(found), range = chunk.range] {
            append(subject, found, range);
            for (const auto& [rank, trained] : found.ranks)
                trainedRanks[rank] |= trained;
        };
    };
    const auto rehearse = [&](const SweepRange& chunk, Scout& scout) {
        const Subject& subject = subjects[chunk.item];
        for (const Content& content : subject.evidence.tensor->contents)
            if (subject.reads(&content))
                scout.read({*subject.evidence.tensor, content, subject.evidence.replica}, chunk.range);
    };
    const auto rehearseEarlier = [&](const SweepRange& chunk, Scout& scout) {
        if (const Tensor* before = subjects[chunk.item].earlier)
            for (const Content* content :
                 {before->bestWeights(), before->find(role::expAvg), before->find(role::expAvgSq)})
                if (content)
                    scout.read({*before, *content}, chunk.range);
    };
    sweep(stretches, {{files, rehearse}, {earlierFiles, rehearseEarlier}}, examineChunk, chunkElements / 2);
    files.checkUnchanged();

    Examination examination;
    for (Subject& subject : subjects) {
        subject.closeZeros();
        examination.tensors.push_back(std::move(subject.evidence));
    }
    for (const auto& [rank, trained] : trainedRanks)
        if (!trained)
            examination.ranksWithoutVariance.push_back(rank);
    return examination;
}

} // namespace shardscope
