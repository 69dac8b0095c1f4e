/* cuBLAS stores matrices by columns, and so takes each of ours for its transpose. It is therefore
 * asked for out^T = b^T a^T. */
#include "compute/cuda/blas.cuh"

#include <initializer_list>

namespace on_gpu
{

static bool check_blas(cuda_device *g, cublasStatus_t result)
{
    if (result != CUBLAS_STATUS_SUCCESS)
        fail(g, "multiply matrices", cublasLtGetStatusString(result));
    return result == CUBLAS_STATUS_SUCCESS;
}

static void lay_out(cuda_device *g, cublasLtMatrixLayout_t layout, const tensor &t)
{
    check_blas(g, cublasLtMatrixLayoutInit(layout, t.type == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_32F,
                                           static_cast<uint64_t>(t.cols),
                                           static_cast<uint64_t>(t.rows), t.stride));
}

/* CUBLAS_COMPUTE_32F never rounds fp32 inputs to TF32. */
static void describe(cuda_device *g, cublasLtMatmulDesc_t product, factor first, factor second)
{
    const cublasOperation_t ways[] = {first.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                      second.transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    check_blas(g, cublasLtMatmulDescInit(product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check_blas(g, cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &ways[0],
                                                 sizeof *ways));
    check_blas(g, cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSB, &ways[1],
                                                 sizeof *ways));
}

/* A sum that cuBLAS splits must be joined in fp32, in the workspace. */
static void state_needs(cuda_device *g, cublasLtMatmulPreference_t needs)
{
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
        check_blas(g, cublasLtMatmulPreferenceSetAttribute(needs, which, &value, sizeof value));
    };
    check_blas(g, cublasLtMatmulPreferenceInit(needs));
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{WORKSPACE_BYTES});
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        set(operand, BLAS_ALIGNMENT);
}

void multiply(cuda_device *g, blas_lane on, tensor out, factor a, factor b, tensor add)
{
    const float one = 1, of_add = add.data ? 1 : 0;
    if (!add.data) add = out;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatmulPreferenceOpaque_t needs;
    cublasLtMatrixLayoutOpaque_t first, second, added, result;
    describe(g, &product, b, a);
    state_needs(g, &needs);
    lay_out(g, &first, b.values);
    lay_out(g, &second, a.values);
    lay_out(g, &added, add);
    lay_out(g, &result, out);

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    if (!ready(g) ||
        !check_blas(g, cublasLtMatmulAlgoGetHeuristic(g->blas, &product, &first, &second, &added,
                                                      &result, &needs, 1, &best, &found)))
        return;
    check_blas(g, !found ? CUBLAS_STATUS_NOT_SUPPORTED
                         : cublasLtMatmul(g->blas, &product, &one, b.values.data, &first,
                                          a.values.data, &second, &of_add, add.data, &added,
                                          out.data, &result, &best.algo, on.workspace,
                                          WORKSPACE_BYTES, on.stream));
}

} // namespace on_gpu
