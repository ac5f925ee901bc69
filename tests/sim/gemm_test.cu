// cublasGemmEx against a plain loop, and what it refuses.
#include <cublas_v2.h>

#include <random>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

template <class T>
constexpr cudaDataType kType = std::is_same_v<T, float>    ? CUDA_R_32F
                               : std::is_same_v<T, __half> ? CUDA_R_16F
                                                           : CUDA_R_16BF;

// Column-major, with NaN between the columns. Small integers make every sum exact in f32.
template <class T>
struct Matrix {
  Matrix(int rows, int columns, std::mt19937& random) : leading(rows + 3), values(leading * columns, T(NAN)) {
    for (int j = 0; j < columns; ++j) {
      for (int i = 0; i < rows; ++i) values[j * leading + i] = T(static_cast<float>(random() % 17) - 8);
    }
  }

  float at(int i, int j, bool transposed = false) const {
    return static_cast<float>(transposed ? values[i * leading + j] : values[j * leading + i]);
  }

  int leading;
  std::vector<T> values;
};

// A product of 2 by 2 matrices, for tests that change one argument.
struct Product {
  const void* a = upload<float>({1, 2, 3, 4});
  const void* b = upload<float>({1, 0, 0, 1});
  float* c = allocate<float>(4);
  int m = 2, lda = 2, ldb = 2, ldc = 2;
  float alpha = 1, beta = 0;
  cudaDataType a_type = CUDA_R_32F, b_type = CUDA_R_32F, c_type = CUDA_R_32F;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
};

class SimGemm : public DeviceTest {
 protected:
  void SetUp() override { ASSERT_EQ(cublasCreate(&handle), CUBLAS_STATUS_SUCCESS); }

  void TearDown() override {
    EXPECT_EQ(cublasDestroy(handle), CUBLAS_STATUS_SUCCESS);
    DeviceTest::TearDown();
  }

  cublasStatus_t run(const Product& p) {
    return cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, p.m, 2, 2, &p.alpha, p.a, p.a_type, p.lda, p.b,
                        p.b_type, p.ldb, &p.beta, p.c, p.c_type, p.ldc, p.compute, CUBLAS_GEMM_DEFAULT);
  }

  template <class In, class Out>
  void compare(int m, int n, int k, bool flip_a, bool flip_b) {
    SCOPED_TRACE(testing::Message() << m << "x" << n << "x" << k << ", transposes " << flip_a << flip_b);
    std::mt19937 random(m);
    const Matrix<In> a(flip_a ? k : m, flip_a ? m : k, random), b(flip_b ? n : k, flip_b ? k : n, random);
    const Matrix<Out> before(m, n, random);
    const float alpha = 0.5, beta = -2;
    Out* c = upload(before.values);
    ASSERT_EQ(
        cublasGemmEx(handle, flip_a ? CUBLAS_OP_T : CUBLAS_OP_N, flip_b ? CUBLAS_OP_T : CUBLAS_OP_N, m, n, k,
                     &alpha, upload(a.values), kType<In>, a.leading, upload(b.values), kType<In>, b.leading,
                     &beta, c, kType<Out>, before.leading, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        CUBLAS_STATUS_SUCCESS);
    Matrix<Out> after = before;
    after.values = download(c, before.values.size());
    for (int j = 0; j < n; ++j) {
      for (int i = 0; i < m; ++i) {
        float sum = 0;
        for (int p = 0; p < k; ++p) sum += a.at(i, p, flip_a) * b.at(p, j, flip_b);
        ASSERT_EQ(after.at(i, j), static_cast<float>(Out(alpha * sum + beta * before.at(i, j))));
      }
      for (int i = m; i < after.leading; ++i) ASSERT_TRUE(std::isnan(after.at(i, j)));
    }
  }

  template <class In, class Out>
  void compare_all() {
    const int sizes[][3] = {{1, 1, 1}, {15, 5, 255}, {16, 6, 256}, {17, 7, 257}, {50, 20, 600}};
    for (const auto& size : sizes) {
      for (int flips = 0; flips < 4; ++flips)
        compare<In, Out>(size[0], size[1], size[2], flips & 1, flips & 2);
    }
  }

  cublasHandle_t handle = nullptr;
};

TEST_F(SimGemm, F32) { compare_all<float, float>(); }
TEST_F(SimGemm, F16) { compare_all<__half, __half>(); }
TEST_F(SimGemm, F16ToF32) { compare_all<__half, float>(); }
TEST_F(SimGemm, Bf16) { compare_all<__nv_bfloat16, __nv_bfloat16>(); }
TEST_F(SimGemm, Bf16ToF32) { compare_all<__nv_bfloat16, float>(); }

TEST_F(SimGemm, AZeroFactorLeavesItsMatricesUnread) {
  Product product;
  ASSERT_EQ(run(product), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(download(product.c, 4), ElementsAre(1, 2, 3, 4));
  product.a = allocate<float>(4);
  product.alpha = 0;
  product.beta = 2;
  ASSERT_EQ(run(product), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(download(product.c, 4), ElementsAre(2, 4, 6, 8));
}

TEST_F(SimGemm, Tf32RoundsTheInputs) {
  const Product product{.a = upload<float>({4097, 4099, 3, 4})};
  run(product);
  EXPECT_THAT(download(product.c, 4), ElementsAre(4097, 4099, 3, 4));
  ASSERT_EQ(cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH), CUBLAS_STATUS_SUCCESS);
  run(product);
  EXPECT_THAT(download(product.c, 4), ElementsAre(4096, 4100, 3, 4));
}

TEST_F(SimGemm, RunsInItsStreamWithTheScalarsOfTheCall) {
  cudaStream_t stream = make_stream(cudaStreamNonBlocking);
  ASSERT_EQ(cublasSetStream(handle, stream), CUBLAS_STATUS_SUCCESS);
  Product product;
  ASSERT_EQ(run(product), CUBLAS_STATUS_SUCCESS);
  product.alpha = 9;
  EXPECT_THAT(download(product.c, 4), Each(IsNan()));
  cudaStreamSynchronize(stream);
  EXPECT_THAT(download(product.c, 4), ElementsAre(1, 2, 3, 4));
}

TEST_F(SimGemm, RefusesTypesThatCublasRefuses) {
  EXPECT_EQ(run({.a_type = CUDA_R_16BF}), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(run({.c_type = CUDA_R_16F}), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(run({.a_type = CUDA_R_16F, .b_type = CUDA_R_16F, .c_type = CUDA_R_16BF}),
            CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(run({.a_type = CUDA_R_16F, .b_type = CUDA_R_16F, .compute = CUBLAS_COMPUTE_32F_FAST_TF32}),
            CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(SimGemm, RefusesBadSizesAndPointers) {
  const auto refusal = [&](const Product& product) {
    const cublasStatus_t status = run(product);
    EXPECT_EQ(status, CUBLAS_STATUS_INVALID_VALUE);
    return std::string(cublasGetStatusString(status));
  };
  const float host[4] = {};
  EXPECT_THAT(refusal({.m = -1}), HasSubstr("m = -1"));
  EXPECT_THAT(refusal({.lda = 1}), HasSubstr("A has 2 rows but a leading dimension of 1"));
  EXPECT_THAT(refusal({.ldb = 1}), HasSubstr("B has 2 rows"));
  EXPECT_THAT(refusal({.ldc = 3}), HasSubstr("C spans 20 bytes at byte 0 of a 16-byte"));
  EXPECT_THAT(refusal({.b = host}), HasSubstr("B is host memory"));
  EXPECT_THAT(refusal({.a = allocate<char>(32) + 2}), HasSubstr("A is not aligned"));
  EXPECT_EQ(cublasSetStream(nullptr, nullptr), CUBLAS_STATUS_NOT_INITIALIZED);
  char* workspace = allocate<char>(1024);
  EXPECT_EQ(cublasSetWorkspace(handle, workspace + 256, 768), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(cublasSetWorkspace(handle, workspace + 16, 768), CUBLAS_STATUS_INVALID_VALUE);
}

}  // namespace
}  // namespace firstdiff::sim_test
