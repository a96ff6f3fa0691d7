package io.ctxpool.onnxruntime;

import io.ctxpool.DeviceBuffer;

/** ONNX's numbers for element types, which its files and its C API share. */
final class ElementTypes {
  private ElementTypes() {}

  static int of(DeviceBuffer buffer) {
    return switch (buffer.dtype()) {
      case F32 -> 1;
      case U8 -> 2;
      case I8 -> 3;
      case U16 -> 4;
      case I16 -> 5;
      case I32 -> 6;
      case I64 -> 7;
      case BOOL -> 9;
      case F16 -> 10;
      case F64 -> 11;
      case U32 -> 12;
      case U64 -> 13;
      case BF16 -> 16;
      case F8_E4M3 -> 17;
      case F8_E4M3FNUZ -> 18;
      case F8_E5M2 -> 19;
      case F8_E5M2FNUZ -> 20;
      case C64, F8_E8M0 ->
          throw new IllegalArgumentException("ONNX Runtime has no tensor like " + buffer);
    };
  }
}
