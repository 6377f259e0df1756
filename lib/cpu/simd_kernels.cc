// Compiled once for each instruction set, with JAXOPS_KERNEL_TABLE naming the result.
//
// Call nothing here or in the simd_ headers that is inline but not always inlined, such as the
// standard algorithms: the linker keeps one copy of those, and it could be the AVX-512 one.
#include "cpu/simd.h"
#include "cpu/simd_attention.h"
#include "cpu/simd_copy.h"
#include "cpu/simd_gelu.h"
#include "cpu/simd_select.h"
#include "cpu/simd_small_step.h"
#include "cpu/simd_softmax.h"
#include "cpu/simd_transpose.h"

namespace jaxops::cpu {
namespace {

template <class Bits>
constexpr WidthKernels<Bits> kForWidth{group_maxima<Bits>, triple<Bits>};

template <class T>
constexpr FloatKernels<T> kForFloat{summarize_logits<T>,
                                    step_small_items<T>,
                                    accumulate<T>,
                                    sum_row<T>,
                                    narrow_row<T>,
                                    widen_row<T>,
                                    softmax_row<Real<T>>,
                                    softmax_columns<Real<T>>,
                                    rows_to_columns<Real<T>>,
                                    columns_to_rows<Real<T>>,
                                    blank_row<Real<T>>,
                                    blank_columns<Real<T>>,
                                    gelu_row<T>,
                                    attend_chunk<Real<T>>};

}  // namespace

extern const SimdKernels JAXOPS_KERNEL_TABLE{
    kForWidth<uint8_t>,  kForWidth<uint16_t>, kForWidth<uint32_t>,
    kForWidth<uint64_t>, kForFloat<Float16>,  kForFloat<BFloat16>,
    kForFloat<float>,    kForFloat<double>,   copy_wide_row};

}  // namespace jaxops::cpu
