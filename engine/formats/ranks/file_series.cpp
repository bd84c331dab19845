#include "engine/formats/ranks/file_series.h"

#include "engine/containers/torch_file.h"
#include "engine/formats/common/file_names.h"
#include "engine/formats/ranks/ranks.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <span>

namespace shardscope::ranks {
namespace {

constexpr std::string_view rankMark = "<rank>";
constexpr std::string_view worldMark = "<world>";

/// Gives the series of this one file. A name with the numbers of several kinds of rank belongs to none.
std::optional<FileSeries> seriesOfFile(const std::string& name) {
    static const RE2 torchFile(R"((?i)[^./<][^/<]*\.(pt|pth|bin|ckpt))");
    static const RE2 world(R"((?i)(world_?size[-_]?|[-_]of[-_])(\d{1,9}))");
    static const RE2 rank(R"((?i)((?:^|[^a-z])rank[-_.]?|^consolidated\.)(\d{1,9}))");
    static const RE2 otherWord(R"((?i)((?:^|[^a-z])(?:tp|mp|shard)[-_.]?)(\d{1,9}))");
    if (!RE2::FullMatch(name, torchFile))
        return std::nullopt;
    FileSeries series{.pattern = name};
    const auto widthOf = [](const std::string& digits) { return digits.starts_with('0') ? digits.size() : 1; };
    std::string before;
    std::string digits;
    if (RE2::PartialMatch(name, world, &before, &digits)) {
        RE2::Replace(&series.pattern, world, fmt::format("\\1{}", worldMark));
        series.worldDigits = widthOf(digits);
        series.worldSize = static_cast<int>(*parseIndex(digits));
    }
    const RE2& number = RE2::PartialMatch(name, rank) ? rank : otherWord;
    if (!RE2::PartialMatch(series.pattern, number, &before, &digits) ||
        RE2::GlobalReplace(&series.pattern, number, fmt::format("\\1{}", rankMark)) != 1 || series.worldSize == 0)
        return std::nullopt;
    series.rankDigits = widthOf(digits);
    series.ranks = {static_cast<int>(*parseIndex(digits))};
    return series;
}

std::vector<FileSeries> allSeriesIn(const Listing& listing) {
    std::map<std::pair<std::string, std::optional<int>>, FileSeries> found;
    for (const auto& [name, path] : listing.files) {
        if (const std::optional<FileSeries> one = seriesOfFile(name)) {
            FileSeries& series = found.try_emplace({one->pattern, one->worldSize}, *one).first->second;
            series.rankDigits = std::max(series.rankDigits, one->rankDigits);
            series.ranks.insert(*one->ranks.begin());
        }
    }
    std::vector<FileSeries> all;
    for (auto& [key, series] : found)
        all.push_back(std::move(series));
    std::ranges::stable_sort(all, naturalLess, &FileSeries::pattern);
    return all;
}

bool isOfVerl(const FileSeries& series) {
    return series.pattern == verlModelPattern || series.pattern == verlOptimizerPattern ||
           series.pattern == verlExtraPattern;
}

bool namesOptimizer(const FileSeries& series) {
    return lowerCase(series.pattern).find("optim") != std::string::npos;
}

bool namesModel(const FileSeries& series) {
    static const RE2 other(R"((?i)rng|random|sched|extra|data|sampler|scaler|metric|log[^a-z])");
    return !namesOptimizer(series) && !RE2::PartialMatch(series.pattern, other);
}

/// A pickle names its classes near its start.
bool startsWithShards(const Listing& listing, const FileSeries& series) {
    const auto file = listing.files.find(series.nameOf(*series.ranks.begin(), series.size()));
    if (file == listing.files.end())
        return false;
    const std::string start = ByteSource(*file->second.open()).readUpTo(0, 64 << 10);
    return start.find("DTensor") != std::string::npos || start.find("ShardedTensor") != std::string::npos;
}

bool holdsChosenFile(const Listing& listing, const FileSeries& series) {
    const std::optional<FileSeries> chosen = seriesOfFile(listing.chosen);
    return chosen && chosen->worldSize == series.worldSize &&
           (chosen->pattern == series.pattern || (isOfVerl(*chosen) && isOfVerl(series)));
}

std::vector<FileSeries> modelSeriesIn(const Listing& listing, std::string_view format) {
    const bool meansFolder = listing.chosen.empty() || (format == verlFormat && listing.chosen == verlConfigFile) ||
                             (format == llamaFormat && listing.chosen == llamaParamsFile);
    std::vector<FileSeries> models;
    for (FileSeries& series : allSeriesIn(listing)) {
        if (!meansFolder && !holdsChosenFile(listing, series))
            continue;
        if (format == verlFormat && isOfVerl(series)) {
            // The optimizer's files alone still show which model files are missing.
            if (series.pattern != verlModelPattern)
                series = {.pattern = std::string(verlModelPattern), .worldSize = series.worldSize};
            const auto same = std::ranges::find(models, series.worldSize, &FileSeries::worldSize);
            same == models.end() ? models.push_back(series) : same->ranks.merge(series.ranks);
        } else if (format == llamaFormat && series.pattern == llamaPattern && listing.has(llamaParamsFile)) {
            models.push_back(series);
        } else if (format == seriesFormat && namesModel(series)) {
            // A lone file is the whole model of a DDP run, and "lora_rank8.pt" is of no rank at all.
            if ((series.ranks.size() > 1 && series.ranks.contains(0)) || startsWithShards(listing, series))
                models.push_back(series);
        }
    }
    return models;
}

std::optional<int> configuredWorldSize(const Listing& listing) try {
    const auto file = listing.files.find(verlConfigFile);
    return file == listing.files.end() ? std::nullopt
                                       : fromJson<std::optional<int>>(file->second.readJson()["world_size"]);
} catch (const Error&) {
    return std::nullopt;
}

/// Gives the numbers in a name, which tell its step.
std::string digitsOf(std::string pattern) {
    std::erase_if(pattern, [](char c) { return c < '0' || c > '9'; });
    return pattern;
}

FileSeries chooseModel(LayoutBuilder& builder) {
    std::vector<FileSeries> models = modelSeriesIn(builder.listing, builder.layout.format);
    const auto narrow = [&](auto fits) {
        if (std::ranges::any_of(models, fits))
            std::erase_if(models, std::not_fn(fits));
    };
    narrow(
        [world = configuredWorldSize(builder.listing)](const FileSeries& s) { return world && s.worldSize == world; });
    narrow([](const FileSeries& series) { return series.pattern.starts_with("model"); });
    std::vector<std::string> names;
    for (const FileSeries& series : models)
        names.push_back(series.nameOf(0, series.size()));
    static const RE2 step(R"((?i)(step|iter|epoch|checkpoint|ckpt)[a-z]*[-_=]?\d)");
    const auto isOtherStep = [&](const FileSeries& series) {
        return withoutDigits(series.pattern) == withoutDigits(models.back().pattern) &&
               series.worldSize == models.back().worldSize && RE2::PartialMatch(series.pattern, step);
    };
    if (models.size() != 1 && (models.empty() || !std::ranges::all_of(models, isOtherStep)))
        refuse("it holds the ranks' files of {}; name a file of one: {}", counted(std::ssize(names), "save"),
               joinFirst(names));
    if (models.size() > 1)
        builder.report({.severity = Severity::Warning,
                        .code = "several_checkpoints",
                        .message = fmt::format("{} holds {}; this is the last, {}", builder.listing.folder.string(),
                                               counted(std::ssize(names), "checkpoint"), names.back())});
    return models.back();
}

} // namespace

std::string FileSeries::nameOf(int rank, int world) const {
    std::string name = pattern;
    name.replace(name.find(rankMark), rankMark.size(), fmt::format("{:0{}}", rank, rankDigits));
    if (const std::size_t at = name.find(worldMark); at != std::string::npos)
        name.replace(at, worldMark.size(), fmt::format("{:0{}}", world, worldDigits));
    return name;
}

bool recognisesVerl(const Listing& listing) {
    return !modelSeriesIn(listing, verlFormat).empty();
}

bool recognisesLlama(const Listing& listing) {
    return !modelSeriesIn(listing, llamaFormat).empty();
}

bool recognisesSeries(const Listing& listing) {
    return !modelSeriesIn(listing, seriesFormat).empty();
}

SavedSeries chooseSeries(LayoutBuilder& builder) {
    SavedSeries saved{chooseModel(builder)};
    const bool isVerl = builder.layout.format == verlFormat;
    std::vector<FileSeries> optimizers;
    for (const FileSeries& series : allSeriesIn(builder.listing)) {
        if (series.worldSize != saved.model.worldSize || digitsOf(series.pattern) != digitsOf(saved.model.pattern))
            continue;
        if (isVerl ? series.pattern == verlOptimizerPattern : namesOptimizer(series))
            optimizers.push_back(series);
        else if (series.pattern == verlExtraPattern)
            saved.extra = series;
    }
    if (optimizers.size() == 1)
        saved.optimizer = optimizers.front();
    return saved;
}

std::vector<FileId> expectSeries(LayoutBuilder& builder, const FileSeries& series, int ranks) {
    builder.checkPlausible(ranks);
    if (ranks > maxRanks)
        refuse("the limit is {} ranks", formatCount(maxRanks));
    std::vector<FileId> files;
    for (int rank = 0; rank < ranks && series.exists(); ++rank)
        files.push_back(builder.expect(series.nameOf(rank, ranks), rank));
    for (auto rank = series.ranks.lower_bound(ranks); rank != series.ranks.end(); ++rank)
        builder.addStray(series.nameOf(*rank, ranks), fmt::format("that has {}", counted(ranks, "rank")));
    return files;
}

void forEachRank(LayoutBuilder& builder, const std::vector<FileId>& files,
                 const std::function<void(int rank, const py::Value& root)>& use) {
    builder.task.begin("Reading headers", std::ssize(files));
    // Only a few pickles are in memory at a time.
    const int atOnce = isDistant(builder.layout) ? distantRequests / 4 : workerCount();
    for (int first = 0; first < std::ssize(files); first += atOnce) {
        py::List roots(std::min<std::size_t>(atOnce, files.size() - first));
        forEachFile(builder.layout, std::ssize(roots),
                    [&](Index at) { roots[at] = builder.loadTorch(files[first + at]); });
        for (int rank = first; rank < first + std::ssize(roots); ++rank) {
            try {
                if (builder.isIntact(files[rank]))
                    use(rank, roots[rank - first]);
            } catch (const Error& error) {
                builder.reject(files[rank], FileStatus::Damaged, "damaged_shard",
                               fmt::format("cannot be used: {}", error.what()));
            }
        }
        builder.task.advance(std::ssize(roots));
    }
}

py::List firstRootsOf(const Listing& listing, const FileSeries& series, std::size_t count) {
    py::List roots;
    for (const int rank : series.ranks) {
        const auto file = listing.files.find(series.nameOf(rank, series.size()));
        try {
            if (roots.size() < count && file != listing.files.end())
                roots.push_back(readTorchFile(ByteSource(*file->second.open())).root);
        } catch (const Error&) {
            continue; // The reader reports the damage.
        }
    }
    return roots;
}

void forgetOtherSteps(Layout& layout) {
    if (layout.format != seriesFormat)
        return;
    std::set<std::string> own;
    std::set<std::string> kinds;
    for (const File& file : layout.files) {
        if (const std::optional<FileSeries> series = seriesOfFile(file.name)) {
            own.insert(series->pattern);
            kinds.insert(withoutDigits(series->pattern));
        }
    }
    std::erase_if(layout.companions, [&](const Companion& companion) {
        const std::optional<FileSeries> series = seriesOfFile(companion.name);
        return series && !own.contains(series->pattern) && kinds.contains(withoutDigits(series->pattern));
    });
}

std::set<std::string> formerRankFiles(const Listing& old, const Listing& fresh) {
    std::set<std::string, std::less<>> patterns;
    for (const FileSeries& series : allSeriesIn(fresh))
        patterns.insert(series.pattern);
    if (patterns.contains(verlModelPattern))
        patterns.insert({std::string(verlOptimizerPattern), std::string(verlExtraPattern)});
    std::set<std::string> names;
    for (const auto& [name, path] : old.files)
        if (const std::optional<FileSeries> series = seriesOfFile(name);
            series ? patterns.contains(series->pattern) : name == llamaChecklistFile && patterns.contains(llamaPattern))
            names.insert(name);
    return names;
}

} // namespace shardscope::ranks
