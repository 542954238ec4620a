package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

func serveHTTP(l net.Listener) error {
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "pong")
		}),
		ReadHeaderTimeout: 10 * time.Second,
	}
	return server.Serve(l)
}

type httpClient struct {
	client http.Client
	url    string
	conn   net.Conn
}

func connectHTTP(address string) (client, error) {
	return &httpClient{
		client: http.Client{Transport: &http.Transport{DialContext: rdmanet.DialContext, ForceAttemptHTTP2: true}},
		url:    "http://" + address,
	}, nil
}

func (c *httpClient) call(ctx context.Context) error {
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(got httptrace.GotConnInfo) { c.conn = got.Conn },
	})
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url, http.NoBody)
	if err != nil {
		return err
	}
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

func (c *httpClient) inspect() rdmanet.Info { return rdmanet.Inspect(c.conn) }

func (c *httpClient) Close() error {
	c.client.CloseIdleConnections()
	return nil
}
