/* Calling cuBLASLt. It is column-major, and so takes each of our row-major matrices for its
 * transpose. It is therefore asked for out^T = b^T a^T. */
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

static void describe_layout(cuda_device *g, cublasLtMatrixLayout_t layout, const tensor &t)
{
    check_blas(g, cublasLtMatrixLayoutInit(layout, t.type == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_32F,
                                           static_cast<uint64_t>(t.cols),
                                           static_cast<uint64_t>(t.rows), t.stride));
}

/* CUBLAS_COMPUTE_32F never rounds fp32 inputs to TF32. */
static void describe(cuda_device *g, cublasLtMatmulDesc_t description, operand first,
                     operand second)
{
    const cublasOperation_t transposes[] = {first.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                            second.transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    check_blas(g, cublasLtMatmulDescInit(description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check_blas(g, cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSA,
                                                 &transposes[0], sizeof *transposes));
    check_blas(g, cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_TRANSB,
                                                 &transposes[1], sizeof *transposes));
}

/* If cuBLAS splits K, the partial sums must be reduced in fp32, in the workspace. */
static void set_preferences(cuda_device *g, cublasLtMatmulPreference_t preference)
{
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
        check_blas(g,
                   cublasLtMatmulPreferenceSetAttribute(preference, which, &value, sizeof value));
    };
    check_blas(g, cublasLtMatmulPreferenceInit(preference));
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{WORKSPACE_BYTES});
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto alignment :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        set(alignment, BLAS_ALIGNMENT);
}

void blas_gemm(cuda_device *g, blas_stream on, tensor out, operand a, operand b, tensor add)
{
    const float alpha = 1, beta = add.data ? 1 : 0;
    if (!add.data) add = out;
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatrixLayoutOpaque_t first, second, added, result;
    describe(g, &description, b, a);
    set_preferences(g, &preference);
    describe_layout(g, &first, b.values);
    describe_layout(g, &second, a.values);
    describe_layout(g, &added, add);
    describe_layout(g, &result, out);

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    if (!ready(g) || !check_blas(g, cublasLtMatmulAlgoGetHeuristic(g->blas, &description, &first,
                                                                   &second, &added, &result,
                                                                   &preference, 1, &best, &found)))
        return;
    check_blas(g, !found ? CUBLAS_STATUS_NOT_SUPPORTED
                         : cublasLtMatmul(g->blas, &description, &alpha, b.values.data, &first,
                                          a.values.data, &second, &beta, add.data, &added, out.data,
                                          &result, &best.algo, on.workspace, WORKSPACE_BYTES,
                                          on.stream));
}

} // namespace on_gpu
