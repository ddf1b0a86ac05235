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

- func: _rnn_weight_grad(Tensor grad_output, Tensor input) -> Tensor
  dispatch:
    CompositeExplicitAutograd: _rnn_weight_grad
    Meta: _rnn_weight_grad_meta
  autogen: _rnn_weight_grad.out
