#include "engine/analysis/values/quantity.h"
#include "engine/support/text.h"

namespace shardscope {
namespace {

/// Negative positions count from the end.
Index parsePosition(std::string_view text, Index size) {
    const bool fromEnd = text.starts_with('-');
    const std::optional<Index> number = parseIndex(text.substr(fromEnd ? 1 : 0));
    if (!number)
        refuse("'{}' is not an index; a slice looks like 3,0:8", text);
    return fromEnd && *number > 0 ? size - *number : *number;
}

Range parseAxis(std::string_view text, Index size) {
    const std::size_t colon = text.find(':');
    if (colon == std::string_view::npos) {
        const Index at = parsePosition(text, size);
        if (at < 0 || at >= size)
            refuse("index {} is outside an axis of size {}", text, size);
        return {at, at + 1};
    }
    const auto bound = [size](std::string_view part, Index absent) {
        return trimmed(part).empty() ? absent : std::clamp<Index>(parsePosition(trimmed(part), size), 0, size);
    };
    const Index begin = bound(text.substr(0, colon), 0);
    return {begin, std::max(begin, bound(text.substr(colon + 1), size))};
}

Box cornerOf(const Shape& shape) {
    Box box = fullBox(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
        box.size[axis] = std::min<Index>(shape[axis], axis + 2 < shape.size() ? 1 : 8);
    return box;
}

template <class T>
std::vector<T> readAs(DType dtype, SourceFiles& files, const Quantity& quantity, const Box& box) {
    std::vector<T> values(elementsOf(box.size));
    TensorReader(files).read({*quantity.tensor, *quantity.content, quantity.replica}, box, dtype,
                             reinterpret_cast<std::byte*>(values.data()));
    return values;
}

} // namespace

std::vector<Json> readBox(SourceFiles& files, const Quantity& quantity, const Box& box) {
    std::vector<Json> values;
    const DType dtype = quantity.content->dtype;
    if (quantity.second) {
        std::vector<float> derived(elementsOf(box.size));
        QuantityReader(files).read(quantity, box, derived.data());
        for (const float value : derived)
            values.emplace_back(double{value});
    } else if (dtype == DType::I64 || dtype == DType::U64) {
        // A double cannot hold these integers, and our JSON cannot hold the upper half of the unsigned ones.
        for (const Index value : readAs<Index>(dtype, files, quantity, box))
            values.push_back(dtype == DType::U64 && value < 0 ? Json(std::to_string(static_cast<std::uint64_t>(value)))
                                                              : Json(value));
    } else {
        for (const double value : readAs<double>(DType::F64, files, quantity, box))
            values.push_back(isFloating(dtype) ? Json(value) : Json(static_cast<Index>(value)));
    }
    return values;
}

Box parseSlice(std::string_view text, const Shape& shape) {
    text = trimmed(text);
    if (text.starts_with('[') && text.ends_with(']'))
        text = trimmed(text.substr(1, text.size() - 2));
    Box box = fullBox(shape);
    if (text.empty())
        return box;
    const std::vector<std::string> axes = split(text, ',');
    if (axes.size() > shape.size())
        refuse("the slice {} has too many axes for the shape {}", text, formatShape(shape));
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
        const Range range = parseAxis(trimmed(axes[axis]), shape[axis]);
        box.offset[axis] = range.begin;
        box.size[axis] = range.size();
    }
    return box;
}

ValuesReply readValues(const Layout& layout, const ValuesRequest& request) {
    const Tensor* tensor = &requireTensor(layout, request.tensor);
    Quantity quantity = requireQuantity(layout, *tensor, request.signal);
    chooseReplica(quantity, request.replica);
    const Box box = request.slice.empty() ? cornerOf(tensor->shape) : parseSlice(request.slice, tensor->shape);
    if (elementsOf(box.size) > maxValuesPerRequest)
        refuse("the slice has {} values, and the limit is {}; `shardscope merge` exports full tensors",
               formatCount(elementsOf(box.size)), formatCount(maxValuesPerRequest));
    ValuesReply reply{
        tensor->name,  quantity.name, std::string(nameOf(quantity.second ? DType::F32 : quantity.content->dtype)),
        tensor->shape, box.offset,    box.size};
    if (elementsOf(box.size) > 0) {
        SourceFiles files(layout);
        reply.values = readBox(files, quantity, box);
    }
    return reply;
}

} // namespace shardscope
