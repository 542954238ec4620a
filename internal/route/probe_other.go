//go:build !linux

package route

import "github.com/go-rdma/rdma/internal/sock"

func probeMTU(sock.Flow) (int, error) { return 0, sock.Unsupported }
