#include "engine/analysis/diff/diff.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/sweep.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/consolidated/own_names.h"
#include "engine/formats/megatron/megatron.h"
#include "engine/formats/open.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/formats/several_models.h"
#include "engine/layout/replicas.h"
#include "engine/models/model_match.h"
#include "engine/support/text.h"
#include "engine/support/topology_text.h"
#include "kernels/statistics.h"

#include <cmath>
#include <cstring>
#include <map>
#include <set>

namespace shardscope {
namespace {

/// A tensor under the name that a merged file would give it.
struct Entry {
    std::string name;
    std::string role;
    TensorContent source;
    /// The replica is set for a later pipeline stage's own copy.
    std::optional<std::size_t> replica = {};
};

std::string mergedName(const std::string& name, const std::string& role) {
    return role == role::weight ? name : fmt::format("optimizer.{}.{}", role, name);
}

std::vector<Entry> entriesOf(const Layout& layout, bool weightsOnly) {
    std::vector<Entry> entries;
    for (const Tensor& tensor : layout.tensors) {
        if (const Content* weights = tensor.kind == TensorKind::Nameless ? nullptr : tensor.bestWeights()) {
            entries.push_back({tensor.name, std::string(role::weight), {&tensor, weights}});
            for (const std::string& alias : tensor.aliases)
                entries.push_back({alias, std::string(role::weight), {&tensor, weights}});
        }
        for (const Content& content : tensor.contents)
            if (!weightsOnly &&
                (role::isMoment(content.role) || (tensor.kind == TensorKind::Nameless && content.role == role::master)))
                entries.push_back({tensor.name, content.role, {&tensor, &content}});
    }
    for (std::size_t index = 0, count = entries.size(); index < count; ++index) {
        const TensorContent source = entries[index].source;
        const std::vector<std::size_t> copies = stageCopiesOf(layout, *source.first, *source.second);
        for (std::size_t copy = 1; copy < copies.size(); ++copy)
            entries.push_back({fmt::format("{} (copy {})", entries[index].name, copy + 1), entries[index].role, source,
                               copies[copy]});
    }
    return entries;
}

/// A gap, with the two values where it is widest.
struct Distance : kernels::Gap {
    void append(const Distance& later, Index offset) {
        if (later.absolute > absolute) {
            a = later.a;
            b = later.b;
        }
        Gap::append(later, offset);
    }

    double a = 0;
    double b = 0;
};

struct Comparison {
    const Entry* a;
    const Entry* b;
    Distance distance;

    /// Merging would make floats of both, and so compare them.
    bool asFloats() const {
        const DType inA = a->source.second->dtype;
        const DType inB = b->source.second->dtype;
        return isFloating(inA) && isFloating(inB) && (inA != DType::F64 || inB != DType::F64);
    }
};

/// Returns NaN for a type without real numbers. A long double holds every 64-bit integer.
long double exactValue(DType dtype, const std::byte* element) {
    if (dtype == DType::I64 || dtype == DType::U64) {
        std::uint64_t bits = 0;
        std::memcpy(&bits, element, sizeof bits);
        return dtype == DType::U64 ? static_cast<long double>(bits)
                                   : static_cast<long double>(static_cast<Index>(bits));
    }
    double value = NAN;
    if (canConvert(dtype, DType::F64))
        convertElements(dtype, element, DType::F64, reinterpret_cast<std::byte*>(&value), 1);
    return value;
}

/// Each thread needs its own Comparer.
class Comparer {
public:
    Comparer(SourceFiles& a, SourceFiles& b, const DiffRequest& request)
        : m_readerOfA(a), m_readerOfB(b), m_request(request) {}

    Distance compare(const Comparison& pair, Range range) {
        const DType dtype = pair.asFloats() ? DType::F32 : pair.a->source.second->dtype;
        const auto bytes = static_cast<std::size_t>(bytesOf(dtype, range.size()));
        m_a.resize(std::max(m_a.size(), bytes));
        m_b.resize(m_a.size());
        m_readerOfA.read({*pair.a->source.first, *pair.a->source.second, pair.a->replica}, range, dtype, m_a.data());
        m_readerOfB.read({*pair.b->source.first, *pair.b->source.second, pair.b->replica}, range, dtype, m_b.data());
        if (std::memcmp(m_a.data(), m_b.data(), bytes) == 0)
            return {};
        return pair.asFloats() ? betweenFloats(range.size()) : betweenExactValues(dtype, static_cast<Index>(bytes));
    }

private:
    Distance betweenFloats(Index count) const {
        const auto* a = reinterpret_cast<const float*>(m_a.data());
        const auto* b = reinterpret_cast<const float*>(m_b.data());
        const kernels::Gap gap = kernels::gapBetween(
            {a, a + count}, b,
            {static_cast<float>(m_request.absoluteTolerance), static_cast<float>(m_request.relativeTolerance)});
        return gap.differing == 0 ? Distance() : Distance{gap, a[gap.absoluteAt], b[gap.absoluteAt]};
    }

    /// Complex and packed elements that differ in any bit are infinitely far apart.
    Distance betweenExactValues(DType dtype, Index bytes) const {
        const Index width = bytesOf(dtype, 1);
        Distance total;
        for (Index at = 0; at < bytes; at += width) {
            if (std::memcmp(&m_a[at], &m_b[at], width) == 0)
                continue;
            const long double a = exactValue(dtype, &m_a[at]);
            const long double b = exactValue(dtype, &m_b[at]);
            if (a == b || (isFloating(dtype) && std::isnan(a) && std::isnan(b)))
                continue;
            Distance one{{1, 1, INFINITY, INFINITY, 0, 0}, static_cast<double>(a), static_cast<double>(b)};
            if (const long double gap = std::abs(a - b); std::isfinite(gap)) {
                one.beyondTolerance =
                    gap > m_request.absoluteTolerance + m_request.relativeTolerance * std::abs(b) ? 1 : 0;
                one.absolute = static_cast<double>(gap);
                one.relative = static_cast<double>(gap / std::max(std::abs(a), std::abs(b)));
            }
            total.append(one, at * 8 / bitsOf(dtype));
        }
        return total;
    }

    TensorReader m_readerOfA;
    TensorReader m_readerOfB;
    const DiffRequest& m_request;
    std::vector<std::byte> m_a;
    std::vector<std::byte> m_b;
};

std::string mismatchOf(const Entry& a, const Entry& b) {
    const auto& [tensorOfA, contentOfA] = a.source;
    const auto& [tensorOfB, contentOfB] = b.source;
    if (tensorOfA->shape != tensorOfB->shape)
        return fmt::format("the shapes are {} and {}", formatShape(tensorOfA->shape), formatShape(tensorOfB->shape));
    if (contentOfA->dtype != contentOfB->dtype && !(isFloating(contentOfA->dtype) && isFloating(contentOfB->dtype)))
        return fmt::format("the types are {} and {}", nameOf(contentOfA->dtype), nameOf(contentOfB->dtype));
    return {};
}

/// Pairs the entries by name. A tied weight is compared once, and its moments match under any of its names.
std::vector<Comparison> pairEntries(const std::vector<Entry>& inA, const std::vector<Entry>& inB, DiffReply& reply) {
    std::unordered_map<std::string, const Entry*> byName;
    for (const Entry& entry : inB) {
        byName[mergedName(entry.name, entry.role)] = &entry;
        for (const std::string& alias : entry.source.first->aliases)
            byName.emplace(mergedName(alias, entry.role), &entry);
    }
    std::vector<Comparison> pairs;
    std::set<const Entry*> matched;
    std::set<std::pair<const Content*, const Content*>> seen;
    for (const Entry& entry : inA) {
        auto found = byName.find(mergedName(entry.name, entry.role));
        for (const std::string& alias : entry.source.first->aliases)
            if (found == byName.end() && entry.role != role::weight)
                found = byName.find(mergedName(alias, entry.role));
        if (found == byName.end()) {
            reply.onlyInA.push_back(mergedName(entry.name, entry.role));
            continue;
        }
        const Entry& other = *found->second;
        matched.insert(&other);
        if (!entry.replica && !seen.emplace(entry.source.second, other.source.second).second)
            continue;
        if (const std::string mismatch = mismatchOf(entry, other); !mismatch.empty())
            reply.differences.push_back(
                {.name = entry.name, .role = entry.role, .mismatch = mismatch, .shape = entry.source.first->shape});
        else
            pairs.push_back({&entry, &other});
    }
    for (const Entry& entry : inB)
        if (!matched.contains(&entry))
            reply.onlyInB.push_back(mergedName(entry.name, entry.role));
    return pairs;
}

void compareValues(const Layout& a, const Layout& b, std::vector<Comparison>& pairs, const DiffRequest& request,
                   Task& task) {
    const auto bytesIn = [](const Comparison& pair, Index count) {
        return checkedAdd(bytesOf(pair.a->source.second->dtype, count), bytesOf(pair.b->source.second->dtype, count));
    };
    std::vector<SweepRange> stretches;
    Index bytes = 0;
    for (const Comparison& pair : pairs) {
        stretches.push_back({stretches.size(), {0, elementsOf(pair.a->source.first->shape)}});
        bytes = checkedAdd(bytes, bytesIn(pair, stretches.back().range.size()));
    }
    task.begin("Comparing", bytes);
    SourceFiles filesOfA(a);
    SourceFiles filesOfB(b);
    auto comparers = perWorker<Comparer>(filesOfA, filesOfB, request);
    const auto sourceOf = [&](SourceFiles& files, const Entry* Comparison::* side) {
        return SweepSource{files, [&pairs, side](const SweepRange& chunk, Scout& scout) {
                               const Entry& entry = *(pairs[chunk.item].*side);
                               scout.read({*entry.source.first, *entry.source.second, entry.replica}, chunk.range);
                           }};
    };
    sweep(stretches, {sourceOf(filesOfA, &Comparison::a), sourceOf(filesOfB, &Comparison::b)},
          [&](const SweepRange& chunk, int worker) -> Fold {
              Comparison& pair = pairs[chunk.item];
              const Distance distance = comparers[worker].compare(pair, chunk.range);
              task.advance(bytesIn(pair, chunk.range.size()));
              return [&pair, distance, offset = chunk.range.begin] { pair.distance.append(distance, offset); };
          });
    filesOfA.checkUnchanged();
    filesOfB.checkUnchanged();
}

void addDisagreeingReplicas(std::string_view side, const Layout& layout, const std::vector<Entry>& entries,
                            DiffReply& reply, Task& task) {
    std::vector<TensorContent> contents;
    for (const Entry& entry : entries)
        if (entry.name == entry.source.first->name)
            contents.push_back(entry.source);
    for (Finding& finding : checkReplicas(layout, std::move(contents), task).findings) {
        finding.message = fmt::format("in {}, {}", side, finding.message);
        reply.findings.push_back(std::move(finding));
    }
}

void noteLayouts(const Layout& a, const Layout& b, const std::vector<Comparison>& pairs, DiffReply& reply) {
    const auto describe = [](const Layout& layout) {
        return fmt::format("{} ({})", layout.format, describeTopology(layout.topology));
    };
    if (describe(a) != describe(b))
        reply.notes.push_back(fmt::format("A is {}; B is {}", describe(a), describe(b)));
    for (const auto& [side, layout] : {std::pair("A", &a), {"B", &b}}) {
        for (Finding& warning : warningsOf(*layout)) {
            warning.message = fmt::format("in {}: {}", side, warning.message);
            reply.findings.push_back(std::move(warning));
        }
        if (const auto note = std::ranges::find(layout->findings, finding::dequantized, &Finding::code);
            note != layout->findings.end())
            reply.notes.push_back(fmt::format("in {}, {}", side, note->message));
        std::vector<std::string> unread;
        for (const Companion& companion : layout->companions)
            unread.push_back(companion.name);
        if (!unread.empty())
            reply.notes.push_back(fmt::format("files of {} that were not compared: {}", side, joinFirst(unread)));
    }
    std::map<std::pair<DType, DType>, Index> types;
    for (const Comparison& pair : pairs)
        ++types[{pair.a->source.second->dtype, pair.b->source.second->dtype}];
    for (const auto& [both, count] : types)
        if (both.first != both.second)
            reply.notes.push_back(fmt::format("{}: {} in A and {} in B", counted(count, "tensor"), nameOf(both.first),
                                              nameOf(both.second)));
}

/// Two folders of several models are compared model by model.
void compareOtherModels(const Layout& a, const Layout& b, const DiffRequest& request, DiffReply& reply, Task& task) {
    const std::size_t pairs = std::min(a.otherModels.size(), b.otherModels.size());
    for (const auto& [side, only] : {std::pair(&a, &reply.onlyInA), {&b, &reply.onlyInB}}) {
        for (const auto& model : std::span(side->otherModels).subspan(pairs)) {
            only->push_back(aboutModel(*model, "the entire model"));
            reply.equal = false;
        }
    }
    for (std::size_t index = 0; index < pairs; ++index) {
        const Layout& model = *a.otherModels[index];
        DiffReply other = compareCheckpoints(model, *b.otherModels[index], request, task);
        const auto append = [&](auto& from, auto& to, auto text) {
            for (auto& each : from) {
                std::invoke(text, each) = aboutModel(model, std::invoke(text, each));
                to.push_back(std::move(each));
            }
        };
        append(other.differences, reply.differences, &TensorDifference::name);
        append(other.onlyInA, reply.onlyInA, std::identity());
        append(other.onlyInB, reply.onlyInB, std::identity());
        append(other.settings, reply.settings, &SettingDifference::name);
        append(other.findings, reply.findings, &Finding::message);
        reply.equal = reply.equal && other.equal;
        reply.tensorsCompared += other.tensorsCompared;
        reply.elementsCompared += other.elementsCompared;
    }
}

/// Gives both layouts as the values that they stand for, or nothing for one that is compared as it is stored.
std::pair<std::optional<Layout>, std::optional<Layout>> valuesOf(const Layout& a, const Layout& b) {
    const bool areBothQuantized = isQuantized(a) && isQuantized(b);
    const KeptScales kept = areBothQuantized ? KeptScales::OfActivations : KeptScales::None;
    std::optional<Layout> inA = dequantized(a, kept);
    std::optional<Layout> inB = dequantized(b, kept);
    // A copy without its config may still have the same codes and scales.
    if (areBothQuantized && (whyStillQuantized(*inA) == nullptr) != (whyStillQuantized(*inB) == nullptr)) {
        const Finding problem = *whyStillQuantized(whyStillQuantized(*inA) ? *inA : *inB);
        Layout& stuck = whyStillQuantized(*inA) ? *inA : *inB;
        inA = a;
        inB = b;
        stuck.findings.push_back(problem);
    }
    return {std::move(inA), std::move(inB)};
}

/// Gives a checkpoint of Megatron or its relatives the form of its twin, or nothing if it needs no other.
std::optional<Layout> underNamesOf(const Layout& twin, const Layout& own) {
    if (megatron::hasOwnNames(own) && megatron::hasOwnNames(twin))
        return megatron::comparableWith(twin, own);
    const bool isTwinKnown = matchModel(twin).has_value();
    if (isTwinKnown ? matchModel(own).has_value() : !megatron::hasOwnNames(own))
        return std::nullopt;
    Layout layout = own;
    layout.model = isTwinKnown ? twin.model : own.model;
    std::optional<Layout> mapped = megatron::inTransformersForm(layout);
    if (mapped)
        megatron::handOverOptimizer(*mapped);
    return mapped;
}

} // namespace

DiffReply compareCheckpoints(const Layout& storedA, const Layout& storedB, const DiffRequest& request, Task& task) {
    for (const double tolerance : {request.absoluteTolerance, request.relativeTolerance})
        if (!std::isfinite(tolerance) || tolerance < 0)
            refuse("a tolerance is a finite number of at least 0, not {}", tolerance);
    requireWhole(storedA);
    requireWhole(storedB);
    const std::optional<Layout> mappedA = underNamesOf(storedB, storedA);
    const std::optional<Layout> mappedB = underNamesOf(storedA, storedB);
    const Layout& namedA = mappedA ? *mappedA : storedA;
    const Layout& namedB = mappedB ? *mappedB : storedB;
    const auto [valuesOfA, valuesOfB] = valuesOf(namedA, namedB);
    const Layout& first = valuesOfA ? *valuesOfA : namedA;
    const Layout& second = valuesOfB ? *valuesOfB : namedB;
    // A folder from `merge` has the names that transformers loads, which need not be its source's.
    const std::optional<Layout> renamedB = consolidated::withNamesOf(first, second);
    const std::optional<Layout> renamedA = renamedB ? std::nullopt : consolidated::withNamesOf(second, first);
    const Layout& a = renamedA ? *renamedA : first;
    const Layout& b = renamedB ? *renamedB : second;
    DiffReply reply{.a = a.location().string(), .b = b.location().string()};
    if (renamedA || renamedB)
        reply.notes.push_back(fmt::format("{} has the names that transformers loads, and is compared under those of {}",
                                          renamedA ? "A" : "B", renamedA ? "B" : "A"));
    if (!a.mapping.empty() || !b.mapping.empty())
        reply.notes.push_back(
            fmt::format("{} is compared as transformers holds the model, without the vocabulary's padding",
                        a.mapping.empty() ? "B" : "A"));
    const std::vector<Entry> inA = entriesOf(a, request.weightsOnly);
    const std::vector<Entry> inB = entriesOf(b, request.weightsOnly);
    std::vector<Comparison> pairs = pairEntries(inA, inB, reply);
    const auto mismatches = std::ssize(reply.differences);
    compareValues(a, b, pairs, request, task);
    addDisagreeingReplicas("A", a, inA, reply, task);
    addDisagreeingReplicas("B", b, inB, reply, task);
    noteLayouts(a, b, pairs, reply);
    compareSettings(a, b, request.weightsOnly, reply, task);

    reply.equal = mismatches == 0 && reply.onlyInA.empty() && reply.onlyInB.empty() && reply.settings.empty() &&
                  !hasError(reply.findings);
    for (const auto& [entry, other, distance] : pairs) {
        const Shape& shape = entry->source.first->shape;
        ++reply.tensorsCompared;
        reply.elementsCompared += elementsOf(shape);
        reply.equal = reply.equal && distance.beyondTolerance == 0;
        if (distance.differing > 0)
            reply.differences.push_back({entry->name, entry->role, "", shape, distance.differing,
                                         distance.beyondTolerance, distance.absolute,
                                         unflatten(distance.absoluteAt, shape), distance.a, distance.b,
                                         distance.relative, unflatten(distance.relativeAt, shape)});
    }
    std::ranges::stable_sort(reply.differences.begin() + mismatches, reply.differences.end(), std::greater(),
                             &TensorDifference::maxAbsolute);
    compareOtherModels(first, second, request, reply, task);
    reply.identical = reply.equal && reply.differences.empty();
    return reply;
}

} // namespace shardscope
