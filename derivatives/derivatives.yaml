# Derivatives. patches/manifest.toml names the patch that carries each entry. An entry for a stock
# operator holds only the keys that it adds or replaces.

- name: _rnn_scan(Tensor input, Tensor h0, Tensor? c0, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? w_hr, int mode, bool reverse) -> (Tensor h, Tensor c, Tensor gates, Tensor cell_out)
  input, h0, c0, w_ih, w_hh, b_ih, b_hh, w_hr: "rnn_scan_backward({grad_h, grad_c, grad_gates, grad_cell_out}, input, h0, c0, w_ih, w_hh, w_hr, {h, c, gates, cell_out}, mode, reverse, grad_input_mask)"
  h, c, gates, cell_out: "rnn_scan_jvp({input_t, h0_t, c0_t, {w_ih_t, w_hh_t, b_ih_t, b_hh_t, w_hr_t}}, input_p, h0_p, c0_p, w_ih_p, w_hh_p, w_hr_p, {h, c, gates, cell_out}, mode, reverse)"

- name: _rnn_linear_scan(Tensor? u_h, Tensor? u_c, Tensor? u_gates, Tensor? u_out, Tensor gates, Tensor? carry, Tensor w_hh, Tensor? w_hr, int mode, bool reverse, bool transpose) -> (Tensor z_h, Tensor z_c, Tensor z_gates, Tensor z_out)
  u_h, u_c, u_gates, u_out, gates, carry, w_hh, w_hr: "rnn_linear_scan_backward({grad_z_h, grad_z_c, grad_z_gates, grad_z_out}, gates, carry, w_hh, w_hr, {z_h, z_c, z_gates, z_out}, mode, reverse, transpose, grad_input_mask)"
  z_h, z_c, z_gates, z_out: "rnn_linear_scan_jvp({u_h_t, u_c_t, u_gates_t, u_out_t}, {gates_t, carry_t}, w_hh_t, w_hr_t, {gates_p, carry_p}, w_hh_p, w_hr_p, {z_h, z_c, z_gates, z_out}, mode, reverse, transpose)"

- name: _rnn_weight_grad(Tensor grad_output, Tensor input) -> Tensor
  grad_output: input.conj().bmm(grad.mT())
  input: grad_output.conj().bmm(grad)
  result: at::_rnn_weight_grad(grad_output_t, input_p) + at::_rnn_weight_grad(grad_output_p, input_t)

- name: _pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)
  result0: std::get<0>(at::_pack_padded_sequence(input_t, lengths, batch_first))
