# New operators. patches/manifest.toml names the patch that carries each one.

- func: _rnn_scan(Tensor input, Tensor h0, Tensor? c0, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? w_hr, int mode, bool reverse) -> (Tensor h, Tensor c, Tensor gates, Tensor cell_out)
  dispatch:
    CompositeExplicitAutograd: _rnn_scan
    Meta: _rnn_scan_meta
  autogen: _rnn_scan.out

- func: _rnn_linear_scan(Tensor? u_h, Tensor? u_c, Tensor? u_gates, Tensor? u_out, Tensor gates, Tensor? carry, Tensor w_hh, Tensor? w_hr, int mode, bool reverse, bool transpose) -> (Tensor z_h, Tensor z_c, Tensor z_gates, Tensor z_out)
  dispatch:
    CompositeExplicitAutograd: _rnn_linear_scan
    Meta: _rnn_linear_scan_meta
  autogen: _rnn_linear_scan.out

- func: _rnn_cell_hvp(Tensor gates, Tensor? carry, Tensor? g_out, Tensor? g_c, Tensor? v_gates, Tensor? v_carry, int mode) -> (Tensor to_gates, Tensor to_carry)
  dispatch:
    CompositeExplicitAutograd: _rnn_cell_hvp
    Meta: _rnn_cell_hvp_meta
  autogen: _rnn_cell_hvp.out

- func: _rnn_weight_grad(Tensor grad_output, Tensor input) -> Tensor
  dispatch:
    CompositeExplicitAutograd: _rnn_weight_grad
    Meta: _rnn_weight_grad_meta
  autogen: _rnn_weight_grad.out

- func: _linalg_cofactor(Tensor A, Tensor directions) -> Tensor
  dispatch:
    CompositeExplicitAutograd: _linalg_cofactor
    Meta: _linalg_cofactor_meta
  autogen: _linalg_cofactor.out

- func: _linalg_small_lu(Tensor A) -> (Tensor LU, Tensor pivots, Tensor info)
  dispatch:
    CPU: _linalg_small_lu
    Meta: _linalg_small_lu_meta
  autogen: _linalg_small_lu.out

- func: _linalg_small_solve(Tensor A, Tensor B) -> (Tensor result, Tensor info)
  dispatch:
    CPU: _linalg_small_solve
    Meta: _linalg_small_solve_meta
  autogen: _linalg_small_solve.out

- func: _linalg_small_det(Tensor A) -> Tensor
  dispatch:
    CPU: _linalg_small_det
    Meta: _linalg_small_det_meta
  autogen: _linalg_small_det.out

- func: _linalg_small_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)
  dispatch:
    CPU: _linalg_small_slogdet
    Meta: _linalg_small_slogdet_meta
  autogen: _linalg_small_slogdet.out

- func: _block_diag_batched(Tensor[] blocks) -> Tensor
  dispatch:
    CompositeExplicitAutograd: _block_diag_batched
    Meta: _block_diag_batched_meta
  autogen: _block_diag_batched.out

- func: _cdist_gradient(Tensor grad_output, Tensor x1, Tensor x2, float p, Tensor cdist) -> Tensor
  dispatch:
    CompositeExplicitAutograd: _cdist_gradient
  autogen: _cdist_gradient.out
