package workload

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// File downloads a file in the page cache from http.ServeContent, which uses sendfile on TCP.
func File(size settings.Size) Shape {
	return Shape{
		Size: size, Messages: 1,
		serve: func(l net.Listener) error {
			// The file has no name, since a worker is killed and cannot remove one.
			kept, err := os.CreateTemp("", "rdmanet-bench")
			if err != nil {
				return err
			}
			defer kept.Close()
			_, err = kept.Write(payload.New(size).Next())
			if err := errors.Join(err, os.Remove(kept.Name())); err != nil {
				return err
			}
			path := fmt.Sprint("/proc/self/fd/", kept.Fd())
			return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				f, err := os.Open(path)
				if err != nil {
					http.Error(w, err.Error(), http.StatusInternalServerError)
					return
				}
				defer f.Close()
				w.Header().Set("Content-Type", binaryType)
				http.ServeContent(w, r, "", time.Time{}, f)
			}))
		},
		connect: func(dial dialFunc) (trial.Client, error) {
			return load.New(1, func() (load.Caller, error) {
				client, err := keepAlive(dial, 1)
				return &downloader{client: client, want: payload.New(size).Next(), buf: make([]byte, copyBuffer)}, err
			})
		},
	}
}

const (
	// copyBuffer is the size of io.Copy's.
	copyBuffer = 32 * settings.KiB
	// fullCheck is how often a download is compared in full, starting with the first. Of the
	// others, the length and both ends of each read are checked.
	fullCheck = 16
)

type downloader struct {
	client    *http.Client
	want, buf []byte
	left      []byte // of want, in the current download
	count     uint64
}

func (d *downloader) Call() error {
	response, err := d.client.Get(benchURL)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the file server says %s", response.Status)
	}
	d.left = d.want
	if _, err := io.CopyBuffer(d, response.Body, d.buf); err != nil {
		return err
	}
	if len(d.left) > 0 {
		return fmt.Errorf("%w: download %d lacks %d bytes", payload.ErrCorrupt, d.count, len(d.left))
	}
	d.count++
	return nil
}

// Write checks the next bytes of a download.
func (d *downloader) Write(p []byte) (int, error) {
	n := len(p)
	if n > len(d.left) || p[0] != d.left[0] || p[n-1] != d.left[n-1] || d.count%fullCheck == 0 && !bytes.Equal(p, d.left[:n]) {
		return 0, fmt.Errorf("%w: download %d differs", payload.ErrCorrupt, d.count)
	}
	d.left = d.left[n:]
	return n, nil
}
