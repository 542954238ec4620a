// Package background tests, between two hosts, the streams that get RDMA once they are
// busy: in background mode, behind shared ports and virtual addresses, and after outages.
package background
