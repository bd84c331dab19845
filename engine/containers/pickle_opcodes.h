#pragma once

namespace shardscope::py {

/// The opcodes have the names of Python's pickletools.
// clang-format off
enum class Op : unsigned char {
    Mark = '(', Stop = '.', Pop = '0', PopMark = '1', Dup = '2', Proto = 0x80, Frame = 0x95,
    None = 'N', NewTrue = 0x88, NewFalse = 0x89, BinFloat = 'G',
    Int = 'I', Long = 'L', BinInt = 'J', BinInt1 = 'K', BinInt2 = 'M', Long1 = 0x8A, Long4 = 0x8B,
    BinString = 'T', ShortBinString = 'U', BinUnicode = 'X', ShortBinUnicode = 0x8C, BinUnicode8 = 0x8D,
    BinBytes = 'B', ShortBinBytes = 'C', BinBytes8 = 0x8E, ByteArray8 = 0x96,
    EmptyTuple = ')', Tuple = 't', Tuple1 = 0x85, Tuple2 = 0x86, Tuple3 = 0x87,
    EmptyList = ']', List = 'l', Append = 'a', Appends = 'e',
    EmptyDict = '}', Dict = 'd', SetItem = 's', SetItems = 'u',
    EmptySet = 0x8F, AddItems = 0x90, FrozenSet = 0x91,
    Global = 'c', StackGlobal = 0x93, Reduce = 'R', NewObj = 0x81, NewObjEx = 0x92, Build = 'b',
    BinPersId = 'Q',
    BinGet = 'h', LongBinGet = 'j', BinPut = 'q', LongBinPut = 'r', Memoize = 0x94,
};
// clang-format on

} // namespace shardscope::py
