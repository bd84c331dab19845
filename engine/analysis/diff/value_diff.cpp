#include "engine/analysis/diff/diff.h"
#include "engine/layout/overlap.h"
#include "engine/support/file.h"

#include <cmath>
#include <cstring>
#include <map>

namespace shardscope {
namespace {

using py::Kind;

bool sameNumber(double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b));
}

Json shortly(const py::Value& value) {
    constexpr Index mostValues = 12;
    return py::describe(value, mostValues);
}

/// Reads a view's elements in row-major order.
class ViewReader {
public:
    explicit ViewReader(const py::TensorView& view) : m_view(view), m_width(bytesOf(view.dtype, 1)) {
        if (view.storage->file && !view.storage->literal && view.contiguous())
            m_file = view.storage->file->open();
        else
            m_storage = py::contentOf(*view.storage);
    }

    std::string read(Range range) const {
        if (m_file)
            return m_file->readString(m_view.storage->offset + (m_view.offset + range.begin) * m_width,
                                      range.size() * m_width);
        std::string bytes;
        for (Index at = range.begin; at < range.end; ++at)
            bytes.append(m_storage, (m_view.offset + dot(unflatten(at, m_view.shape), m_view.strides)) * m_width,
                         m_width);
        return bytes;
    }

private:
    const py::TensorView& m_view;
    Index m_width;
    std::unique_ptr<Input> m_file;
    std::string m_storage;
};

Json elementOf(DType dtype, std::string_view bytes) {
    if (dtype == DType::I64) {
        Index value = 0;
        std::memcpy(&value, bytes.data(), sizeof value);
        return value;
    }
    if (const std::optional<double> number =
            dtype == DType::U64 ? std::nullopt : py::scalarOf(py::makeLiteralTensor(dtype, {}, std::string(bytes))))
        return isFloating(dtype) ? Json(*number) : Json(static_cast<Index>(*number));
    std::string digits = "0x";
    for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte)
        digits += fmt::format("{:02x}", static_cast<unsigned char>(*byte));
    return digits;
}

/// A dict's keys are matched as text, which is all that JSON and DCP keep of them.
std::map<std::string, const py::Value*> byKey(const py::Items& items) {
    std::map<std::string, const py::Value*> values;
    for (const auto& [key, value] : items)
        values[key.isString()              ? key.string()
               : key.kind() == Kind::Bytes ? key.node()->text
                                           : toText(py::describe(key))] = &value;
    return values;
}

/// Python pickles a set in the order of its hashes, which differs from one process to the next.
py::Value sortedElementsOfSet(const py::Value& set) {
    std::multimap<std::string, py::Value> byText;
    for (const py::Value& argument : set.node()->call->arguments.elements())
        for (const py::Value& element : argument.isSequence() ? argument.elements() : py::List{argument})
            byText.emplace(toText(py::describe(element)), element);
    for (const py::Value& element : set.node()->elements)
        byText.emplace(toText(py::describe(element)), element);
    py::List elements;
    for (const auto& [text, element] : byText)
        elements.push_back(element);
    return py::makeList(std::move(elements));
}

bool isSet(const py::Value& value) {
    const std::string name = value.kind() == Kind::Object ? value.className() : "";
    return (name.ends_with(".set") || name.ends_with(".frozenset")) && value.node()->call->arguments.isSequence();
}

class ValueComparer {
public:
    explicit ValueComparer(Task& task) : m_task(task) {}

    void compare(const py::Value& a, const py::Value& b, const std::string& path) {
        if (a.isMapping() && b.isMapping())
            return compareItems(a.items(), b.items(), path);
        if (a.isSequence() && b.isSequence())
            return compareElements(a.elements(), b.elements(), path);
        if (isSet(a) && isSet(b))
            return compare(sortedElementsOfSet(a), sortedElementsOfSet(b), path);
        if (a.kind() != b.kind())
            return compareAcrossKinds(a, b, path);
        switch (a.kind()) {
        case Kind::Tensor:
            return compareTensors(a, b, path);
        case Kind::Storage:
            return compareTexts(py::contentOf(*a.node()->call->tensor->storage),
                                py::contentOf(*b.node()->call->tensor->storage), path);
        case Kind::Object:
            return compareObjects(a, b, path);
        case Kind::Float:
            return sameNumber(a.number(), b.number()) ? void() : add(path, a, b);
        case Kind::String:
        case Kind::Global:
        case Kind::Bytes:
        case Kind::BigInt:
            if (a.node()->text == b.node()->text)
                return;
            return shortly(a) == shortly(b) ? compareTexts(a.node()->text, b.node()->text, path) : add(path, a, b);
        default:
            return shortly(a) == shortly(b) ? void() : add(path, a, b);
        }
    }

    std::vector<ValueDifference> differences;

private:
    void add(const std::string& path, const py::Value& a, const py::Value& b) {
        differences.push_back({path, shortly(a), shortly(b)});
    }

    void compareItems(const py::Items& a, const py::Items& b, const std::string& path) {
        const auto pathOf = [&](const std::string& key) { return path.empty() ? key : path + '.' + key; };
        auto inB = byKey(b);
        for (const auto& [key, value] : byKey(a)) {
            if (const auto other = inB.extract(key))
                compare(*value, *other.mapped(), pathOf(key));
            else if (!value->isNone())
                differences.push_back({pathOf(key), shortly(*value), std::nullopt});
        }
        for (const auto& [key, value] : inB)
            if (!value->isNone())
                differences.push_back({pathOf(key), std::nullopt, shortly(*value)});
    }

    void compareElements(const py::List& a, const py::List& b, const std::string& path) {
        if (a.size() != b.size())
            differences.push_back({fmt::format("len({})", path), std::ssize(a), std::ssize(b)});
        for (std::size_t at = 0; at < std::min(a.size(), b.size()); ++at)
            compare(a[at], b[at], fmt::format("{}[{}]", path, at));
    }

    void compareObjects(const py::Value& a, const py::Value& b, const std::string& path) {
        if (a.className() != b.className())
            return add(path, a, b);
        const py::Node::Call& callOfA = *a.node()->call;
        const py::Node::Call& callOfB = *b.node()->call;
        compare(callOfA.callable, callOfB.callable, path);
        if (callOfA.arguments.truth() || callOfB.arguments.truth())
            compare(callOfA.arguments, callOfB.arguments, path);
        compare(callOfA.keywords, callOfB.keywords, path);
        compare(callOfA.state.value_or(py::Value()), callOfB.state.value_or(py::Value()), path);
        compareElements(a.node()->elements, b.node()->elements, path);
        compareItems(a.node()->items, b.node()->items, path);
    }

    /// A format that keeps state as JSON has only the description of an object or a tensor.
    void compareAcrossKinds(const py::Value& a, const py::Value& b, const std::string& path) {
        const std::optional<double> inA = py::scalarOf(a);
        const std::optional<double> inB = py::scalarOf(b);
        if (inA && inB) {
            if (!sameNumber(*inA, *inB))
                differences.push_back({path, *inA, *inB});
        } else if (toText(py::describe(a)) != toText(py::describe(b))) {
            add(path, a, b);
        }
    }

    void compareTexts(std::string_view a, std::string_view b, const std::string& path) {
        const auto [inA, inB] = std::ranges::mismatch(a, b);
        if (inA != a.end() && inB != b.end())
            differences.push_back({fmt::format("byte {} of {}", inA - a.begin(), path),
                                   static_cast<unsigned char>(*inA), static_cast<unsigned char>(*inB)});
        else if (a.size() != b.size())
            differences.push_back({fmt::format("len({})", path), std::ssize(a), std::ssize(b)});
    }

    void compareTensors(const py::Value& a, const py::Value& b, const std::string& path) {
        constexpr Index chunk = 1 << 16;
        const py::TensorView& viewOfA = a.tensor();
        const py::TensorView& viewOfB = b.tensor();
        const Index count = elementsOf(viewOfA.shape);
        if (viewOfA.dtype != viewOfB.dtype || viewOfA.shape != viewOfB.shape) {
            if (const auto inA = py::scalarOf(a); !inA || inA != py::scalarOf(b))
                add(path, a, b);
            return;
        }
        // A stride of 0 can make a few bytes stand for more elements than can be walked.
        if (count > chunk && count > std::max(viewOfA.storage->bytes, viewOfB.storage->bytes)) {
            if (viewOfA.strides != viewOfB.strides || viewOfA.offset != viewOfB.offset)
                differences.push_back(
                    {"the view of " + path, formatShape(viewOfA.strides), formatShape(viewOfB.strides)});
            return compareTexts(py::contentOf(*viewOfA.storage), py::contentOf(*viewOfB.storage), path);
        }
        const ViewReader readerOfA(viewOfA);
        const ViewReader readerOfB(viewOfB);
        const Index width = bytesOf(viewOfA.dtype, 1);
        for (Index begin = 0; begin < count; begin += chunk) {
            m_task.checkCancelled();
            const Range range{begin, std::min(begin + chunk, count)};
            const std::string inA = readerOfA.read(range);
            const std::string inB = readerOfB.read(range);
            for (Index at = inA == inB ? range.size() : 0; at < range.size(); ++at) {
                const std::string_view bytesOfA = std::string_view(inA).substr(at * width, width);
                const std::string_view bytesOfB = std::string_view(inB).substr(at * width, width);
                if (bytesOfA == bytesOfB)
                    continue;
                const Json first = elementOf(viewOfA.dtype, bytesOfA);
                const Json second = elementOf(viewOfB.dtype, bytesOfB);
                if (isFloating(viewOfA.dtype) && sameNumber(first.number(), second.number()))
                    continue;
                const std::string index =
                    viewOfA.shape.empty() ? "" : formatShape(unflatten(begin + at, viewOfA.shape));
                return differences.push_back({path + index, first, second});
            }
        }
    }

    Task& m_task;
};

} // namespace

std::vector<ValueDifference> comparePickled(const py::Value& a, const py::Value& b, const std::string& path,
                                            Task& task) {
    ValueComparer comparer(task);
    comparer.compare(a, b, path);
    return std::move(comparer.differences);
}

} // namespace shardscope
