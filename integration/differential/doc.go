// Package differential runs seeded programs for the two ends of a connection on
// kernel TCP and on rdmanet, compares the two, and shrinks a failure to a few calls.
//
// TCP leaves some results to timing, so two transcripts cannot simply be equal.
// A model of TCP follows each run. It says which calls must return and which must
// block, and what a call may return. The run on kernel TCP is held to that model
// too, which checks the model on every program. Whatever timing has had no part in
// must also equal the result on kernel TCP. The list of known differences names
// every exception.
package differential
