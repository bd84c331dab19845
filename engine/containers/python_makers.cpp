#include "engine/containers/python_value.h"

namespace shardscope::py {
namespace {

Value tupleOf(const Shape& shape) {
    return makeTuple(List(shape.begin(), shape.end()));
}

} // namespace

Value makeNode(Kind kind, std::string text) {
    auto node = std::make_shared<Node>();
    node->kind = kind;
    node->text = std::move(text);
    if (kind >= Kind::Object)
        node->call = std::make_unique<Node::Call>();
    return Value(std::move(node));
}

Value makeTuple(List elements) {
    Value tuple = makeNode(Kind::Tuple);
    tuple.node()->elements = std::move(elements);
    return tuple;
}

Value makeList(List elements) {
    Value list = makeNode(Kind::List);
    list.node()->elements = std::move(elements);
    return list;
}

Value makeDict(Items items) {
    Value dict = makeNode(Kind::Dict);
    dict.node()->items = std::move(items);
    return dict;
}

Value makeOrderedDict(Items items) {
    Value dict = makeCall(makeGlobal("collections", "OrderedDict"), {});
    dict.node()->items = std::move(items);
    return dict;
}

Value makeGlobal(std::string_view module, std::string_view name) {
    return makeNode(Kind::Global, fmt::format("{}\n{}", module, name));
}

Value makeCall(Value callable, List arguments) {
    Value object = makeNode(Kind::Object);
    object.node()->call->callable = std::move(callable);
    object.node()->call->arguments = makeTuple(std::move(arguments));
    return object;
}

Value makeInstance(std::string_view module, std::string_view name, Value state) {
    Value object = makeCall(makeGlobal(module, name), {});
    object.node()->call->isNew = true;
    if (!state.isNone())
        object.node()->call->state = std::move(state);
    return object;
}

Value makeSize(const Shape& shape) {
    return makeCall(makeGlobal("torch", "Size"), {tupleOf(shape)});
}

Value makeTensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, Index offset) {
    if (bitsOf(dtype) % 8 != 0)
        refuse("PyTorch has no type {}", nameOf(dtype));
    TensorView view{std::move(storage), dtype, offset, shape, contiguousStrides(shape)};
    Value reference = makeNode(Kind::Storage);
    reference.node()->call->tensor = TensorView{view.storage};
    List arguments{reference, offset, tupleOf(shape), tupleOf(view.strides), false, makeOrderedDict({})};
    const bool untyped = storageClassOf(dtype).empty();
    if (untyped)
        arguments.push_back(makeGlobal("torch", nameOf(dtype)));
    Value tensor = makeCall(makeGlobal("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2"),
                            std::move(arguments));
    tensor.node()->kind = Kind::Tensor;
    tensor.node()->call->tensor = std::move(view);
    return tensor;
}

Value makeLiteralTensor(DType dtype, const Shape& shape, std::string bytes) {
    return makeTensor(std::make_shared<Storage>(Storage{.dtype = dtype, .bytes = std::ssize(bytes), .literal = bytes}),
                      dtype, shape);
}

Value fromJson(const Json& json) {
    if (json.isArray()) {
        List elements;
        for (const Json& element : json.array())
            elements.push_back(fromJson(element));
        return makeList(std::move(elements));
    }
    if (json.isObject()) {
        Items items;
        for (const auto& [key, member] : json.object())
            items.emplace_back(key, fromJson(member));
        return makeDict(std::move(items));
    }
    if (json.isNumber())
        return json.isInteger() ? Value(json.integer()) : Value(json.number());
    return json.isString() ? Value(json.string()) : json.isBool() ? Value(json.boolean()) : Value();
}

} // namespace shardscope::py
