// Package routing tests, with packet captures, that RDMA gets round no route,
// tunnel or IPsec policy of a TCP connection.
package routing
