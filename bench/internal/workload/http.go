package workload

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// HTTP posts a body and gets it back, over HTTP/1.1 with keep-alive. The callers
// share a client that keeps a connection for each.
func HTTP(size settings.Size, callers uint) Shape {
	return Shape{
		Size: size, Messages: 2,
		serve: func(l net.Listener) error {
			return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body := make([]byte, size)
				if _, err := io.ReadFull(r.Body, body); err != nil {
					http.Error(w, err.Error(), http.StatusBadRequest)
					return
				}
				w.Header().Set("Content-Type", binaryType)
				_, _ = w.Write(body)
			}))
		},
		connect: func(dial dialFunc) (trial.Client, error) {
			client := &http.Client{Transport: &http.Transport{
				DialContext:         func(context.Context, string, string) (net.Conn, error) { return dial() },
				MaxConnsPerHost:     int(callers),
				MaxIdleConnsPerHost: int(callers),
			}}
			return load.New(callers, func() (load.Caller, error) {
				p := &poster{client: client, messages: payload.New(size)}
				return p, nil
			})
		},
	}
}

const binaryType = "application/octet-stream"

type poster struct {
	client   *http.Client
	messages *payload.Sequence
	answer   bytes.Buffer
}

func (p *poster) Call() error {
	m := p.messages.Next()
	response, err := p.client.Post("http://bench/", binaryType, bytes.NewReader(m))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	p.answer.Reset()
	if _, err := p.answer.ReadFrom(response.Body); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", response.Status, &p.answer)
	}
	return p.messages.CheckEcho(m, p.answer.Bytes())
}
