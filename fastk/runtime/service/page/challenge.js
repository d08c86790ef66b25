// Guides a person through a challenge. This page also does the backend's part: it creates the
// challenge and reads the result. In a product, only the frames may come from the browser.
import { REQUEST_TIMEOUT_MS, captureFrame, createElement, getElement, openCamera, sendRequest, setText } from "./common.js";

const PROMPTS = {
  face_camera: "Look at the camera", turn_left: "Turn left, slowly", turn_right: "Turn right, slowly",
  too_close: "Move back", too_small: "Move closer", cut_off: "Centre your face", turned: "Hold it upright",
  too_dark: "Find more light", too_bright: "Find less light", blurred: "Hold still",
  several_faces: "One face only", occluded: "Uncover your face", no_color: "Use a colour camera",
  scene_hidden: "Turn off effects", background_blurred: "Turn off blur", low_resolution: "Use a sharper camera",
};
const FALLBACK_PROMPT = "Adjust the camera";
const TITLES = { live: "Passed", spoof: "Not passed", retry: "Not finished", error: "Not finished" };
const FRAME_INTERVAL_MS = 100;
const CAMERA_TIMEOUT_MS = 5000;
// The service needs 5 frames a second, so a slow link gets smaller frames.
const MAX_ROUND_TRIP_MS = 200;
const ROUND_TRIP_SMOOTHING = 0.3;
const SCALE_STEP = 0.75;
const MIN_FRAME_SIDE = 480;
const VIBRATION_MS = 60; // a person who has turned away cannot see that the turn has counted

const dialog = getElement("challenge");
const video = dialog.querySelector("video");
const startButton = getElement("challenge-start");
const reference = getElement("challenge-reference");
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
let advice; // by reason, from v1/model
let attempt; // an AbortController, which closing the dialog aborts
let frameScale = 1;

function showStep(step, prompt, detail = "", buttonText = "") {
  dialog.dataset.step = step;
  setText("challenge-prompt", prompt);
  setText("challenge-detail", detail);
  startButton.textContent = buttonText;
  startButton.hidden = !buttonText;
  if (buttonText) startButton.focus();
}

function showProgress({ instruction, completed_turn_count: value, turn_count: max }) {
  const progress = getElement("challenge-progress");
  if (value > progress.value) navigator.vibrate?.(VIBRATION_MS);
  Object.assign(progress, { max, value });
  const prompt = PROMPTS[instruction];
  showStep(instruction, prompt ?? FALLBACK_PROMPT, prompt ? "" : advice[instruction]);
}

function showResult({ label, reason, error, reference_image: imageUrl }) {
  closeCamera();
  reference.hidden = !imageUrl;
  if (imageUrl) reference.src = imageUrl;
  showStep(label, TITLES[label], error ?? advice[reason], label === "live" ? "Repeat" : "Try again");
}

function closeCamera() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
}

// Returns the answer to the last frame, or an error.
async function sendFrames(path, signal) {
  const canvas = createElement("canvas");
  let meanRoundTripMs = 0;
  while (!signal.aborted) {
    const pause = sleep(FRAME_INTERVAL_MS);
    const file = await Promise.race([captureFrame(video, canvas, frameScale), sleep(CAMERA_TIMEOUT_MS)]);
    if (!file) return { label: "error", error: "The camera has stopped." };
    const startTime = performance.now();
    const answer = await sendRequest(`${path}/frames`, REQUEST_TIMEOUT_MS, { file, fileName: "frame.jpg" });
    meanRoundTripMs += ROUND_TRIP_SMOOTHING * (performance.now() - startTime - meanRoundTripMs);
    if (meanRoundTripMs > MAX_ROUND_TRIP_MS) {
      const minScale = Math.min(1, MIN_FRAME_SIDE / Math.min(video.videoWidth, video.videoHeight));
      [frameScale, meanRoundTripMs] = [Math.max(minScale, frameScale * SCALE_STEP), 0];
    }
    if (!answer.error && !signal.aborted) showProgress(answer);
    if (answer.label) return answer;
    await pause;
  }
}

async function runChallenge(signal) {
  showStep("face_camera", PROMPTS.face_camera);
  const challenge = await sendRequest("v1/challenges", REQUEST_TIMEOUT_MS, { method: "POST" });
  let result = challenge;
  if (!challenge.error) {
    const path = `v1/challenges/${challenge.id}`;
    const lastAnswer = await sendFrames(path, signal);
    result = await sendRequest(path, REQUEST_TIMEOUT_MS);
    if (!result.label) result = lastAnswer;
    sendRequest(path, REQUEST_TIMEOUT_MS, { method: "DELETE" });
  }
  if (!signal.aborted) showResult(result);
}

async function prepareChallenge() {
  const { signal } = (attempt = new AbortController());
  reference.hidden = true;
  getElement("challenge-progress").value = 0;
  showStep("ready", "Allow the camera");
  try {
    const stream = await openCamera();
    if (signal.aborted) return stream.getTracks().forEach((track) => track.stop());
    video.srcObject = stream;
    await video.play();
    showStep("ready", "Centre your face", "Then turn your head with each arrow.", "Start");
  } catch (error) {
    if (!signal.aborted) showResult({ label: "error", error: error.message });
  }
}

// `onOpen` releases the camera, if another part of the page has it.
export function enableChallenge(adviceByReason, onOpen) {
  advice = adviceByReason;
  getElement("challenge-open").disabled = false;
  getElement("challenge-open").onclick = () => {
    onOpen();
    dialog.showModal();
    prepareChallenge();
  };
  startButton.onclick = () => (dialog.dataset.step === "ready" ? runChallenge(attempt.signal) : prepareChallenge());
  getElement("challenge-close").onclick = () => dialog.close();
  dialog.onclose = () => {
    attempt.abort();
    closeCamera();
    reference.removeAttribute("src");
  };
}
