// What the page's parts share: elements, requests and the camera.
export const REQUEST_TIMEOUT_MS = 10_000;
// Frames keep the camera's own pixels, since scaling erases the grid of a screen.
const CAMERA_CONSTRAINTS = { facingMode: "user", width: 1280, height: 720, resizeMode: "none" };
const MAX_FRAME_SIDE = 1920;
const JPEG_QUALITY = 0.95;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, { label, style, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (label) element.dataset.label = label;
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

// A screen reader announces each assignment, so only a change is assigned.
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

// Every failure becomes an answer with the label "error".
export async function sendRequest(path, timeoutMs, { file, fileName, method = file ? "POST" : "GET" } = {}) {
  const options = { method, signal: AbortSignal.timeout(Math.ceil(timeoutMs)), headers: { "X-Requested-With": "fastk" } };
  if (file) {
    options.body = new FormData();
    options.body.append("file", file, fileName);
  }
  let response;
  try {
    response = await fetch(new URL(path, location.origin + location.pathname), options); // no password
    return response.status === 204 ? {} : await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") {
      return { label: "error", error: `The service did not answer within ${Math.round(timeoutMs / 1000)} seconds.` };
    }
    if (response && !response.ok) {
      return { label: "error", error: `The service did not answer. Its proxy gave status ${response.status}.` };
    }
    return { label: "error", error: "The service did not answer, or the file could not be sent." };
  }
}

// Throws an error whose message is for the person.
export async function openCamera() {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the camera only on localhost or HTTPS.");
  try {
    return await navigator.mediaDevices.getUserMedia({ video: CAMERA_CONSTRAINTS });
  } catch (error) {
    throw new Error(`The camera cannot be opened: ${error.message}`);
  }
}

// Returns the video's next frame as a JPEG, which is not mirrored.
export async function captureFrame(video, canvas, maxScale = 1) {
  await new Promise((resolve) => video.requestVideoFrameCallback(resolve));
  const scale = Math.min(maxScale, MAX_FRAME_SIDE / Math.max(video.videoWidth, video.videoHeight));
  [canvas.width, canvas.height] = [video.videoWidth * scale, video.videoHeight * scale];
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY));
}
